//! A policy's JMESPath expression, with its variables resolved.

use std::{
    hash::{BuildHasher, RandomState},
    sync::LazyLock,
};

use jmespath::{Variable, ast::Ast};

use super::{
    dataflow::DataFlowAnalyzer,
    error::{QueryError, Result},
    lexer::{self, Source},
    scope::{Origin, Root, Scope},
};
use crate::jmespath::Expression;

/// The maximum length of an expression that a message quotes.
const MAX_QUOTED_CHARACTERS: usize = 200;

/// A 128-bit keyed hash of an expression's text. A policy's author cannot construct a collision,
/// because the hash key is random.
pub type CacheKey = [u64; 2];

static CACHE_KEY_HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

pub struct Query {
    /// The expression as messages quote it, with its braces.
    pub display_text: String,
    pub expression: Expression,
    pub nested_queries: Vec<Query>,
    pub input: Input,
    /// Set if the result depends on the request alone, so that equal expressions can share it.
    pub cache_key: Option<CacheKey>,
    pub origin: Origin,
}

/// The input of the expression. Variable names in the AST are rewritten to index into this input.
pub enum Input {
    /// The value of the expression's only variable.
    Single(Root),
    /// A list of the values of the expression's variables.
    Multiple(Vec<Root>),
}

/// How the result of an expression is used.
pub enum Purpose<'a> {
    /// A value computed from variables.
    Value,
    /// A loop's list. Only the element fields that the loop's expressions read are parsed.
    List,
    /// A value computed from another.
    Transform(&'a Origin),
}

impl Query {
    pub fn compile_bare(text: &str, purpose: Purpose, scope: &mut Scope) -> Result<Self> {
        Self::compile(lexer::scan_bare_expression(text)?, purpose, scope)
    }

    pub(super) fn compile(source: Source, purpose: Purpose, scope: &mut Scope) -> Result<Self> {
        let Source { source_text, code, nested_queries } = source;
        let nested_queries =
            nested_queries.into_iter().map(|nested| Self::compile(nested, Purpose::Value, scope));
        let nested_queries: Vec<_> = nested_queries.collect::<Result<_>>()?;
        let display_text = format_source(&source_text);
        let add_source = |cause| QueryError::InExpression(display_text.clone(), Box::new(cause));
        let mut expression = Expression::parse(&code).map_err(|error| add_source(error.into()))?;

        let current = if let Purpose::Transform(origin) = purpose { Some(origin) } else { None };
        let nested_origins = nested_queries.iter().map(|nested| nested.origin.clone()).collect();
        let mut analyzer =
            DataFlowAnalyzer { scope, nested_origins, roots: Vec::new(), has_multi_select: false };
        let origin = analyzer.analyze(&mut expression.ast, current).map_err(add_source)?;
        let origin =
            if matches!(purpose, Purpose::List) { origin } else { analyzer.select_paths(origin) };

        let is_cacheable = analyzer.roots.iter().all(|(root, _)| !matches!(root, Root::Slot(_)))
            && nested_queries.iter().all(|nested| nested.cache_key.is_some());
        let cache_key = is_cacheable
            .then(|| [0, 1].map(|half| CACHE_KEY_HASHER.hash_one((half, &source_text))));
        let input = Input::bind_roots(analyzer.roots, analyzer.has_multi_select);
        Ok(Self { display_text, expression, nested_queries, input, cache_key, origin })
    }

    /// Whether the expression ends with `|| LITERAL`, and `value` is that literal.
    pub fn has_default(&self, value: &Variable) -> bool {
        let Ast::Or { rhs, .. } = &self.expression.ast else { return false };
        matches!(&**rhs, Ast::Literal { value: default, .. } if **default == *value)
    }
}

fn format_source(source_text: &str) -> String {
    let quoted: String = source_text.chars().take(MAX_QUOTED_CHARACTERS).collect();
    format!("{{{{ {quoted}{} }}}}", if quoted.len() < source_text.len() { "…" } else { "" })
}

impl Input {
    fn bind_roots(nodes: Vec<(Root, &mut Ast)>, has_multi_select: bool) -> Self {
        let mut roots = Vec::new();
        for (root, _) in &nodes {
            if !roots.contains(root) {
                roots.push(*root);
            }
        }
        // A context entry can be null, and `[a, b]` applied to null is null.
        let single_root = match roots[..] {
            [root] if !matches!(root, Root::Slot(_)) || !has_multi_select => Some(root),
            _ => None,
        };
        for (root, node) in nodes {
            let idx = roots.iter().take_while(|other| **other != root).count() as i32;
            *node =
                single_root.map_or(Ast::Index { offset: 0, idx }, |_| Ast::Identity { offset: 0 });
        }
        single_root.map_or(Self::Multiple(roots), Self::Single)
    }
}
