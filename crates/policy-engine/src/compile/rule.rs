//! Compiles one rule into its matcher, variable slots and nested blocks.

use std::ops::Range;

use palisade_api::gate::{self, ContextEntry, Deny, FailureAction, ForEach, Operation};
use serde_json::Value;

use super::{
    condition::Conditions,
    context::Entry,
    query::{Purpose, Query},
    scope::{Origin, Scope},
    template::Text,
};
use crate::{
    field::{InField, Result, ensure, iter_with_paths, reject},
    matching::Matcher,
    request::{FieldMask, Workload},
};

const MAX_SLOT_COUNT: usize = 64;
const MAX_LOOP_DEPTH: usize = 4;

pub struct Rule {
    pub name: String,
    pub action: FailureAction,
    pub matcher: Matcher,
    pub field_mask: FieldMask,
    pub slots: Vec<Slot>,
    pub block: Block,
}

/// A variable that the rule defines. `depth` is the number of enclosing loops.
pub enum Slot {
    Entry {
        entry: Box<Entry>,
        depth: usize,
        /// The entry's path in its rule.
        field: String,
    },
    /// The current element of a loop, which the loop assigns.
    Element,
    Index {
        depth: usize,
    },
}

/// The body of a rule or of a loop.
pub struct Block {
    pub preconditions: Conditions,
    pub check: Check,
}

pub enum Check {
    Deny { conditions: Conditions, message: Text },
    Loops(Vec<Loop>),
}

pub struct Loop {
    pub list: Query,
    pub slots: Range<usize>,
    pub block: Block,
}

/// The uncompiled fields that a rule and a loop have in common.
struct RawBlock<'a> {
    context: &'a [ContextEntry],
    preconditions: &'a Option<Value>,
    deny: &'a Option<Deny>,
    foreach: &'a [ForEach],
}

/// Tracks field paths from the rule's root, because compiled conditions and entries store them.
#[derive(Default)]
struct Compiler<'a> {
    scope: Scope,
    slots: Vec<Slot>,
    message: &'a str,
    /// Whether a condition or a loop's list compares `request.operation` with DELETE.
    tests_delete: bool,
}

impl Rule {
    pub fn compile(
        rule: &gate::Rule,
        action: FailureAction,
        workloads: &[Workload],
    ) -> Result<Self> {
        let gate::Rule { context, preconditions, validate, .. } = rule;
        let gate::Validation { message, failure_action, deny, foreach } = validate;
        let message = message.as_deref().unwrap_or_default();
        let mut compiler = Compiler { message, ..Compiler::default() };
        let raw = RawBlock { context, preconditions, deny, foreach };
        let block = compiler.compile_block(raw, 0, "validate")?;

        // DELETE is opt-in. Otherwise an object that violates a rule could not be deleted.
        let mut operations = vec![Operation::Create, Operation::Update, Operation::Connect];
        operations.extend(compiler.tests_delete.then_some(Operation::Delete));
        Ok(Self {
            name: rule.name.clone(),
            action: failure_action.unwrap_or(action),
            matcher: Matcher::compile(rule, &operations, workloads)?,
            field_mask: compiler.scope.field_mask,
            slots: compiler.slots,
            block,
        })
    }
}

impl Compiler<'_> {
    /// `field` is the path of the parent of `deny` or `foreach`.
    fn compile_block(&mut self, raw: RawBlock, depth: usize, field: &str) -> Result<Block> {
        // The `context` and `preconditions` of the rule itself are outside `validate`.
        let prefix = if depth == 0 { String::new() } else { format!("{field}.") };
        for (raw, field) in iter_with_paths(raw.context, &format!("{prefix}context")) {
            let (entry, origin) = Entry::compile(raw, &mut self.scope).in_field(&field)?;
            let slot = Slot::Entry { entry: Box::new(entry), depth, field: field.clone() };
            self.bind_variable(&[&raw.name], origin, slot).in_field(&field)?;
        }
        let preconditions =
            self.compile_conditions(raw.preconditions, &format!("{prefix}preconditions"))?;
        let check = match (raw.deny, raw.foreach) {
            (Some(Deny { conditions }), []) => {
                let conditions =
                    self.compile_conditions(conditions, &format!("{field}.deny.conditions"))?;
                let message = Text::compile(self.message, &mut self.scope);
                Check::Deny { conditions, message: message.in_field("validate.message")? }
            }
            (None, loops @ [_, ..]) => {
                let field = format!("{field}.foreach");
                let loops = iter_with_paths(loops, &field)
                    .map(|(raw, field)| self.compile_loop(raw, depth, &field));
                Check::Loops(loops.collect::<Result<_>>()?)
            }
            _ => return reject("expected exactly one of deny and foreach").in_field(field),
        };
        Ok(Block { preconditions, check })
    }

    fn compile_loop(&mut self, raw: &ForEach, depth: usize, field: &str) -> Result<Loop> {
        let message = format!("loops nest at most {MAX_LOOP_DEPTH} deep");
        ensure(depth < MAX_LOOP_DEPTH, message).in_field(field)?;
        let ForEach { list, context, preconditions, deny, foreach, .. } = raw;
        let list = Query::compile_bare(list, Purpose::List, &mut self.scope);
        let list = list.in_field("list").in_field(field)?;
        self.tests_delete |= list.origin.operation_use.tests_delete;
        let (first_slot, outer_name_count) = (self.slots.len(), self.scope.names.len());
        let names = ["element", &format!("element{depth}")];
        self.bind_variable(&names, list.origin.clone(), Slot::Element).in_field(field)?;
        let names = ["elementIndex", &format!("elementIndex{depth}")];
        self.bind_variable(&names, Origin::default(), Slot::Index { depth }).in_field(field)?;

        let raw = RawBlock { context, preconditions, deny, foreach };
        let block = self.compile_block(raw, depth + 1, field)?;
        self.scope.names.truncate(outer_name_count);
        Ok(Loop { list, slots: first_slot..self.slots.len(), block })
    }

    fn compile_conditions(&mut self, raw: &Option<Value>, field: &str) -> Result<Conditions> {
        let conditions = Conditions::compile(raw.as_ref(), field, &mut self.scope)?;
        self.tests_delete |= conditions.tests_delete();
        Ok(conditions)
    }

    fn bind_variable(&mut self, names: &[&str], origin: Origin, slot: Slot) -> Result<()> {
        let slot_index = self.slots.len();
        let message =
            format!("a rule has at most {MAX_SLOT_COUNT} variables, of which a loop takes two");
        ensure(slot_index < MAX_SLOT_COUNT, message)?;
        let bindings = names.iter().map(|name| (name.to_string(), slot_index, origin.clone()));
        self.scope.names.extend(bindings);
        self.slots.push(slot);
        Ok(())
    }
}
