//! `jp`: evaluates a JMESPath expression on standard input.

use std::io;

use anyhow::{Context, Result};
use clap::Args;
use palisade_api::manifests;
use palisade_policy_engine::{Expression, Json};

use crate::output::{Format, print, render};

#[derive(Args)]
pub struct Jp {
    /// The expression, without {{ }}, such as 'spec.containers[].image'
    #[arg(value_name = "EXPR")]
    expression: String,
}

impl Jp {
    pub fn run(self) -> Result<()> {
        let expression = Expression::parse(&self.expression)?;
        let input = manifests::read_text(io::stdin()).context("standard input")?;
        let input: Json = serde_json::from_str(&input).context("standard input is not JSON")?;
        let result = expression.search(&input)?;
        print(&render(&serde_json::to_value(result)?, Format::Json)?)
    }
}
