//! Data-flow analysis of an expression: the variables that it names, the request fields that it can
//! read, whether its result can contain request data, and whether it compares `request.operation`
//! with `DELETE`.

use jmespath::ast::Ast;

use super::{
    error::{QueryError, Result},
    lexer::PLACEHOLDER,
    operation_use::OperationUse,
    placeholders,
    scope::{Origin, Root, Scope},
};
use crate::{jmespath::CONSUME_BUDGET, json, request::REQUEST_FIELDS};

/// The maximum number of paths tracked for one value. Above this limit, each path is selected
/// entirely.
const MAX_PATH_COUNT: usize = 16;

/// Functions that compare their arguments, and return neither of them.
const COMPARISON_FUNCTIONS: [&str; 8] = [
    "compare",
    "contains",
    "ends_with",
    "equal_fold",
    "label_match",
    "pattern_match",
    "regex_match",
    "starts_with",
];

pub struct DataFlowAnalyzer<'a, 's> {
    pub scope: &'s mut Scope,
    /// The origin of each nested expression's result.
    pub nested_origins: Vec<Origin>,
    /// The nodes that name a variable.
    pub roots: Vec<(Root, &'a mut Ast)>,
    /// Whether the expression builds a list or an object directly from variables.
    pub has_multi_select: bool,
}

impl<'a> DataFlowAnalyzer<'a, '_> {
    /// `input` is the origin of the current value, or `None` where a name refers to a variable.
    pub fn analyze(&mut self, ast: &'a mut Ast, input: Option<&Origin>) -> Result<Origin> {
        // Many policies write `|| ""` for `|| ''`, and no variable has an empty name.
        if input.is_none() && matches!(ast, Ast::Field { name, .. } if name.is_empty()) {
            *ast = Ast::Literal { offset: 0, value: json::string("") };
        }
        if let (Ast::Field { name, .. }, None) = (&*ast, input) {
            let (root, origin) = self.scope.resolve_variable(name)?;
            self.roots.push((root, ast));
            return Ok(origin);
        }
        let current = || input.cloned().ok_or(QueryError::NoVariable);
        let to_comparison =
            |operands: Origin| Origin::from(operands.operation_use.into_comparison());
        Ok(match ast {
            Ast::Identity { .. } | Ast::Index { .. } | Ast::Slice { .. } => current()?,
            Ast::Field { name, .. } => self.analyze_field(current()?, name)?,
            Ast::Literal { value, .. } => self
                .analyze_placeholders(&value.to_string())
                .merge(OperationUse::from_literal(value).into()),
            Ast::Subexpr { lhs, rhs, .. } | Ast::Projection { lhs, rhs, .. } => {
                let left = self.analyze(lhs, input)?;
                self.analyze(rhs, Some(&left))?
            }
            Ast::Flatten { node, .. } | Ast::Expref { ast: node, .. } => {
                self.analyze(node, input)?
            }
            Ast::Condition { predicate, then, .. } => {
                let predicate = to_comparison(self.analyze_and_select([&mut **predicate], input)?);
                self.analyze(then, input)?.merge(predicate)
            }
            Ast::MultiList { elements, .. } => self.analyze_union(elements, input)?,
            Ast::MultiHash { elements, .. } => {
                let keys: OperationUse =
                    elements.iter().map(|pair| OperationUse::from_text(&pair.key)).collect();
                let values = elements.iter_mut().map(|pair| &mut pair.value);
                self.analyze_and_select(values, input)?.merge(keys.into())
            }
            Ast::ObjectValues { node, .. } => self.analyze_and_select([&mut **node], input)?,
            Ast::Or { lhs, rhs, .. } | Ast::And { lhs, rhs, .. } => {
                self.analyze_and_select([&mut **lhs, rhs], input)?
            }
            Ast::Comparison { lhs, rhs, .. } => {
                to_comparison(self.analyze_and_select([&mut **lhs, rhs], input)?)
            }
            Ast::Not { node, .. } => to_comparison(self.analyze_and_select([&mut **node], input)?),
            Ast::Function { name, args, .. } => self.analyze_call(name, args, input)?,
        })
    }

    fn analyze_call(
        &mut self,
        name: &str,
        arguments: &'a mut [Ast],
        input: Option<&Origin>,
    ) -> Result<Origin> {
        Ok(match (name, arguments) {
            (CONSUME_BUDGET, [multi_select]) => {
                self.has_multi_select |= input.is_none();
                self.analyze(multi_select, input)?
            }
            // The length of a list does not depend on which fields of its items are selected.
            ("length", [list @ Ast::Projection { .. }]) => {
                self.analyze(list, input)?.operation_use.into()
            }
            ("lookup", [collection, key]) => {
                let key_use = self.analyze_and_select([key], input)?.operation_use;
                let origin = self.analyze_and_select([collection], input)?.merge(key_use.into());
                Origin { operation_use: origin.operation_use.select_any_member(), ..origin }
            }
            (_, arguments) => {
                let (references, values): (Vec<_>, Vec<_>) = arguments
                    .iter_mut()
                    .partition(|argument| matches!(argument, Ast::Expref { .. }));
                let mut values = self.analyze_and_select(values, input)?;
                if COMPARISON_FUNCTIONS.contains(&name) {
                    values.operation_use = values.operation_use.into_comparison();
                }
                // An expression reference is applied to the items of the other argument, which is
                // selected entirely.
                self.analyze_union(references, Some(&values.operation_use.into()))?.merge(values)
            }
        })
    }

    /// Merges the origins of the nested expressions whose placeholders occur in `text`.
    fn analyze_placeholders(&self, text: &str) -> Origin {
        let numbered = self.nested_origins.iter().enumerate();
        let referenced = numbered.filter(|(number, _)| placeholders::occurs_in(text, *number));
        referenced.map(|(_, origin)| origin.clone()).fold(Origin::default(), Origin::merge)
    }

    /// Adds the entire value at each path of `origin` to the field mask.
    pub fn select_paths(&mut self, origin: Origin) -> Origin {
        origin.paths.iter().for_each(|path| self.scope.field_mask.insert_path(path).select_all());
        Origin { paths: Vec::new(), ..origin }
    }

    fn analyze_field(&mut self, mut origin: Origin, name: &str) -> Result<Origin> {
        let name_use = self.analyze_placeholders(name).operation_use;
        origin.operation_use = origin.operation_use.select_member(name).merge(name_use);
        if name.contains(PLACEHOLDER) {
            return Ok(self.select_paths(origin));
        }
        if origin.paths == [Vec::<String>::new()]
            && !REQUEST_FIELDS.split(' ').any(|field| field == name)
        {
            return Err(QueryError::UnknownRequestField(name.to_owned()));
        }
        for path in &mut origin.paths {
            path.push(name.to_owned());
            self.scope.field_mask.insert_path(path);
        }
        Ok(origin)
    }

    fn analyze_union(
        &mut self,
        nodes: impl IntoIterator<Item = &'a mut Ast>,
        input: Option<&Origin>,
    ) -> Result<Origin> {
        let mut merged = Origin::default();
        for node in nodes {
            merged = merged.merge(self.analyze(node, input)?);
        }
        Ok(if merged.paths.len() > MAX_PATH_COUNT { self.select_paths(merged) } else { merged })
    }

    fn analyze_and_select(
        &mut self,
        nodes: impl IntoIterator<Item = &'a mut Ast>,
        input: Option<&Origin>,
    ) -> Result<Origin> {
        let merged = self.analyze_union(nodes, input)?;
        Ok(self.select_paths(merged))
    }
}
