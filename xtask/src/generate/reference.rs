//! The reference pages: each field of the custom resources, and each command's help.

use std::fmt::Write;
use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use crate::process::{RunCommand, cmd};

const NOTICE: &str = "<!-- Written by `cargo xtask generate`. -->";

/// Renders one section for each CRD in the YAML stream `crds`.
pub fn render_resources(crds: &str) -> Result<String> {
    let mut page = format!("# Reference: resources\n\n{NOTICE}\n\n");
    page += "`kubectl explain` shows the same. `*` stands for a key, and `[]` for an item.\n";
    for crd in serde_saphyr::from_multiple::<Value>(crds)? {
        let (spec, version) = (&crd["spec"], &crd["spec"]["versions"][0]);
        let schema = &version["schema"]["openAPIV3Schema"];
        let [kind, group, version, scope, description] = [
            &spec["names"]["kind"],
            &spec["group"],
            &version["name"],
            &spec["scope"],
            &schema["description"],
        ]
        .map(escape_markdown);
        write!(page, "\n## {kind}\n\n`{group}/{version}`, scope {scope}. {description}\n\n")?;
        page += "| Field | Type | Meaning |\n|---|---|---|\n";
        append_field_rows(&mut page, "", schema)?;
    }
    Ok(page)
}

/// Appends a table row for each field under `schema`. `prefix` is the field path of `schema`.
fn append_field_rows(page: &mut String, prefix: &str, schema: &Value) -> Result<()> {
    for (keyword, path_suffix) in [("items", "[]"), ("additionalProperties", ".*")] {
        if let Some(inner) = schema.get(keyword) {
            return append_field_rows(page, &format!("{prefix}{path_suffix}"), inner);
        }
    }
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let path = format!("{prefix}.{name}");
        let is_required =
            schema["required"].as_array().is_some_and(|names| names.contains(&name[..].into()));
        let required = if is_required { ", required" } else { "" };
        let description = escape_markdown(&field["description"]);
        writeln!(page, "| `{}` | {}{required} | {description} |", &path[1..], format_type(field))?;
        // Conditions and selectors are standard Kubernetes types, so their fields are omitted.
        if !path.ends_with("status.conditions") && !name.to_lowercase().ends_with("selector") {
            append_field_rows(page, &path, field)?;
        }
    }
    Ok(())
}

fn format_type(field: &Value) -> String {
    match (field["enum"].as_array(), field["type"].as_str()) {
        (Some(values), _) => {
            let values = values.iter().filter_map(Value::as_str).map(|value| format!("`{value}`"));
            format!("one of {}", values.collect::<Vec<_>>().join(", "))
        }
        (_, Some("array")) => format!("list: {}", format_type(&field["items"])),
        (_, name) => name.unwrap_or("any").to_owned(),
    }
}

/// Joins `text` into one line and escapes it for a Markdown table cell.
fn escape_markdown(text: &Value) -> String {
    let line = text.as_str().unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ");
    line.replace('|', r"\|").replace('<', r"\<").replace('*', r"\*")
}

/// Renders the help of each program and its subcommands. Each item of `programs` is the command
/// name that users type and the executable's path.
pub fn render_commands(programs: &[(&str, &Path)]) -> Result<String> {
    let mut page = format!("# Reference: commands\n\n{NOTICE}\n\n");
    page += "The options of a program are also those of its subcommands.\n";
    for (name, program) in programs {
        append_help(&mut page, name, program, &[], "")?;
    }
    Ok(page)
}

fn append_help(
    page: &mut String,
    name: &str,
    program: &Path,
    subcommands: &[&str],
    inherited: &str,
) -> Result<()> {
    // The environment is cleared because clap prints the values of set variables in the help.
    let text = cmd!(program).args(subcommands).arg("-h").env_clear().read_stdout()?;
    let is_inherited = |line: &str| {
        let strip_whitespace = |line: &str| line.split_whitespace().collect::<String>();
        (line.trim_start().starts_with('-') || line.ends_with(':'))
            && inherited
                .lines()
                .any(|inherited_line| strip_whitespace(inherited_line) == strip_whitespace(line))
    };
    let own_blocks = text.trim_end().split("\n\n").filter(|block| !block.lines().all(is_inherited));
    let (level, title) =
        ("#".repeat(2 + subcommands.len()), [&[name], subcommands].concat().join(" "));
    write!(
        page,
        "\n{level} {title}\n\n```text\n{}\n```\n",
        own_blocks.collect::<Vec<_>>().join("\n\n")
    )?;

    let command_lines = text.lines().skip_while(|line| *line != "Commands:").skip(1);
    for subcommand in command_lines
        .map_while(|line| line.split_whitespace().next())
        .filter(|name| *name != "help")
    {
        append_help(
            page,
            name,
            program,
            &[subcommands, &[subcommand]].concat(),
            &(text.clone() + inherited),
        )?;
    }
    Ok(())
}
