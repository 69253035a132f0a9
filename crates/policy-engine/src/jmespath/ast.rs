//! Validates a parsed expression, and rewrites it so that its evaluation is bounded.

use std::mem;

use jmespath::ast::Ast;

use super::{error::ExpressionError, functions};

const MAX_DEPTH: usize = 64;

/// The interpreter adds the step to an `i32` unchecked. No list is this long.
const MAX_STEP: i32 = 1 << 30;

pub fn get_children_mut(ast: &mut Ast) -> Vec<&mut Ast> {
    match ast {
        Ast::Comparison { lhs, rhs, .. }
        | Ast::Projection { lhs, rhs, .. }
        | Ast::And { lhs, rhs, .. }
        | Ast::Or { lhs, rhs, .. }
        | Ast::Subexpr { lhs, rhs, .. }
        | Ast::Condition { predicate: lhs, then: rhs, .. } => vec![lhs, rhs],
        Ast::Expref { ast: node, .. }
        | Ast::Flatten { node, .. }
        | Ast::Not { node, .. }
        | Ast::ObjectValues { node, .. } => vec![node],
        Ast::Function { args: nodes, .. } | Ast::MultiList { elements: nodes, .. } => {
            nodes.iter_mut().collect()
        }
        Ast::MultiHash { elements, .. } => {
            elements.iter_mut().map(|pair| &mut pair.value).collect()
        }
        Ast::Identity { .. }
        | Ast::Field { .. }
        | Ast::Index { .. }
        | Ast::Literal { .. }
        | Ast::Slice { .. } => Vec::new(),
    }
}

pub fn validate_and_rewrite(ast: &mut Ast, depth: usize) -> Result<(), ExpressionError> {
    if depth > MAX_DEPTH {
        return Err(ExpressionError::TooDeep(MAX_DEPTH));
    }
    let mut takes_reference = false;
    match ast {
        Ast::Function { name, args, .. } => {
            functions::validate_call(name, args)?;
            takes_reference = matches!(name.as_str(), "map" | "sort_by" | "min_by" | "max_by");
        }
        Ast::Slice { step: 0, .. } => return Err(ExpressionError::ZeroSliceStep),
        Ast::Slice { step, .. } => *step = (*step).clamp(-MAX_STEP, MAX_STEP),
        Ast::Expref { .. } => return Err(ExpressionError::MisplacedReference),
        _ => {}
    }
    for child in get_children_mut(ast) {
        match child {
            Ast::Expref { ast, .. } if takes_reference => validate_and_rewrite(ast, depth + 1)?,
            child => validate_and_rewrite(child, depth + 1)?,
        }
    }
    // Each `[@, @]` doubles a value, so a multi-select consumes the budget as a function's result
    // does.
    if matches!(ast, Ast::MultiList { .. } | Ast::MultiHash { .. }) {
        let args = vec![mem::replace(ast, Ast::Identity { offset: 0 })];
        *ast = Ast::Function { offset: 0, name: functions::CONSUME_BUDGET.to_owned(), args };
    }
    Ok(())
}
