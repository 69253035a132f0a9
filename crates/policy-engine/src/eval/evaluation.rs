//! The state of one evaluation pass over one rule.
//!
//! A pass never blocks. When a reply is missing, the pass records the call and returns. The rule is
//! evaluated again after its calls complete.

use std::{collections::HashMap, mem, ops::Range};

use tokio::time::Instant;

use super::{
    error::{EvalError, SharedError},
    fetch::{Fetch, Reply},
};
use crate::{
    compile::{Comparison, Entry, Root, Slot, Taint},
    json::{self, Json},
    operators::{StepBudget, ValueSet},
    request::Variables,
};

const MAX_CALL_COUNT: usize = 256;
/// The number of loop elements evaluated between two deadline checks.
const ELEMENTS_PER_CHECK: usize = 16;

pub type Result<T, E = Interrupt> = std::result::Result<T, E>;

/// A value, or an error that the `default` of a context entry can replace. An [`Interrupt`] cannot
/// be replaced.
pub type Recoverable = Result<Json, SharedError>;

/// The reason that a pass exits early.
#[derive(Clone)]
pub enum Interrupt {
    /// A call must complete first.
    Pending,
    /// The entry being loaded depends on this slot, which must be loaded first.
    Dependency(usize),
    Error(SharedError),
}

impl<E: Into<EvalError>> From<E> for Interrupt {
    fn from(error: E) -> Self {
        Self::Error(SharedError::new(error.into()))
    }
}

/// Identifies a call by its entry's slot and the element indexes of the enclosing loops.
pub type CallKey = (usize, Vec<usize>);

/// Computes the value of the context entry in a slot. An entry's expressions read other variables
/// through the [`Evaluation`], so the loader is passed in to keep the imports acyclic.
type EntryLoader = fn(&Entry, usize, &mut Evaluation) -> Result<Json>;

/// The variables and pending calls of one pass over a rule.
pub struct Evaluation<'p, 'e> {
    slots: &'e [Slot],
    load_entry: EntryLoader,
    pub variables: &'e mut Variables<'p>,
    replies: &'e HashMap<CallKey, Reply>,
    deadline: Instant,
    /// The value of each slot, loaded on first use.
    values: Vec<Option<Result<Json>>>,
    /// The index of the current element in each open loop.
    loop_indexes: Vec<usize>,
    element_count: usize,
    is_loading: bool,
    /// Each comparison's address, its latest value and the set built from that value, which a loop
    /// can reuse.
    pub value_sets: Vec<(*const Comparison, Json, ValueSet)>,
    pub wildcard_budget: StepBudget,
    /// The first condition whose operands could not be compared.
    pub comparison_error: Option<EvalError>,
    /// The fetches that must complete before the next pass.
    pub pending_fetches: Vec<(CallKey, Fetch)>,
}

impl<'p, 'e> Evaluation<'p, 'e> {
    pub fn new(
        slots: &'e [Slot],
        load_entry: EntryLoader,
        variables: &'e mut Variables<'p>,
        replies: &'e HashMap<CallKey, Reply>,
        deadline: Instant,
    ) -> Self {
        Self {
            slots,
            load_entry,
            variables,
            replies,
            deadline,
            values: vec![None; slots.len()],
            loop_indexes: Vec::new(),
            element_count: 0,
            is_loading: false,
            value_sets: Vec::new(),
            wildcard_budget: StepBudget::default(),
            comparison_error: None,
            pending_fetches: Vec::new(),
        }
    }

    pub fn get_variable(&mut self, root: Root) -> Result<Json> {
        let get_account = || self.variables.user.service_account().unwrap_or_default();
        let slot = match root {
            Root::Request => return Ok(self.variables.get_request()?),
            Root::Images => return Ok(self.variables.get_images()?),
            Root::ServiceAccountNamespace => return Ok(json::string(get_account().0)),
            Root::ServiceAccountName => return Ok(json::string(get_account().1)),
            Root::Slot(slot) => slot,
        };
        match &self.values[slot] {
            Some(value) => value.clone(),
            None if self.is_loading => Err(Interrupt::Dependency(slot)),
            None => self.load_slot(slot),
        }
    }

    /// Loads `slot` after its dependencies. The loop is iterative, so a long dependency chain
    /// cannot overflow the stack.
    fn load_slot(&mut self, mut slot: usize) -> Result<Json> {
        let mut dependents = Vec::new();
        loop {
            self.is_loading = true;
            let value = match &self.slots[slot] {
                Slot::Entry { entry, .. } => (self.load_entry)(entry, slot, self),
                Slot::Index { depth } => Ok(json::integer(self.loop_indexes[*depth])),
                Slot::Element => Ok(json::null()),
            };
            self.is_loading = false;
            if let Err(Interrupt::Dependency(dependency)) = value {
                dependents.push(mem::replace(&mut slot, dependency));
                continue;
            }
            self.values[slot] = Some(value.clone());
            let Some(next) = dependents.pop() else { return value };
            slot = next;
        }
    }

    /// Whether a wildcard in a value with this `taint` can come from the request. A service can
    /// echo a wildcard that it was sent.
    pub fn is_request_data(&self, taint: Taint) -> bool {
        taint.direct || taint.echoed && self.replies.values().any(|reply| reply.sent_wildcard)
    }

    /// Returns the reply for the entry in `slot`. If there is none, queues the result of
    /// `build_fetch` and interrupts the pass.
    pub fn get_or_request_reply(
        &mut self,
        slot: usize,
        build_fetch: impl FnOnce(&mut Self) -> Result<Fetch>,
    ) -> Result<Recoverable> {
        let depth = if let Slot::Entry { depth, .. } = self.slots[slot] { depth } else { 0 };
        let key = (slot, self.loop_indexes[..depth].to_vec());
        if let Some(reply) = self.replies.get(&key) {
            return Ok(reply.value.clone());
        }
        if self.replies.len() + self.pending_fetches.len() >= MAX_CALL_COUNT {
            return Err(EvalError::TooManyCalls(MAX_CALL_COUNT).into());
        }
        let fetch = build_fetch(self)?;
        self.pending_fetches.push((key, fetch));
        Err(Interrupt::Pending)
    }

    /// Runs `evaluate` for one element of the loop that owns `slots`. The first slot holds the
    /// element.
    pub fn with_element<T>(
        &mut self,
        slots: Range<usize>,
        (index, element): (usize, &Json),
        evaluate: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.element_count += 1;
        if self.element_count.is_multiple_of(ELEMENTS_PER_CHECK) && Instant::now() >= self.deadline
        {
            return Err(EvalError::LoopTimeout.into());
        }
        self.values[slots.clone()].fill(None);
        self.values[slots.start] = Some(Ok(element.clone()));
        self.loop_indexes.push(index);
        let result = evaluate(self);
        self.loop_indexes.pop();
        result
    }
}
