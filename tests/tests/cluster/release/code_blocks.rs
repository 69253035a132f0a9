//! Parses the code blocks of the README and of `docs/`.

use std::fs;

use palisade_tests::get_workspace_root;

pub const INSTALL_PAGE: &str = "docs/install.md";

/// A documented command, and its expected output if the page shows one.
#[derive(Debug)]
pub struct Example {
    pub command: String,
    pub output: Option<String>,
}

impl Example {
    /// Returns whether the command builds Palisade or pushes its images.
    pub fn needs_build(&self) -> bool {
        ["cargo ", "skopeo "].iter().any(|program| self.command.contains(program))
    }
}

pub fn list_pages() -> Vec<String> {
    let docs = fs::read_dir(get_workspace_root().join("docs")).unwrap();
    let docs = docs.map(|file| format!("docs/{}", file.unwrap().file_name().display()));
    docs.filter(|page| page.ends_with(".md")).chain(["README.md".to_owned()]).collect()
}

/// Returns the language and text of each code block of `page`.
fn read_blocks(page: &str) -> Vec<(String, String)> {
    parse_blocks(&fs::read_to_string(get_workspace_root().join(page)).unwrap())
}

fn parse_blocks(text: &str) -> Vec<(String, String)> {
    let parse_block = |fenced: &str| {
        // The text before the closing fence is the block's indentation.
        let (lines, indentation) = fenced.rsplit_once('\n').unwrap();
        let (language, lines) = lines.split_once('\n').unwrap();
        let lines = lines.lines().map(|line| line.strip_prefix(indentation).unwrap_or(line));
        (language.to_owned(), lines.collect::<Vec<_>>().join("\n"))
    };
    text.split("```").skip(1).step_by(2).map(parse_block).collect()
}

pub fn read_yaml_blocks(page: &str) -> Vec<String> {
    read_blocks(page).into_iter().filter(|block| block.0 == "yaml").map(|block| block.1).collect()
}

pub fn read_examples(page: &str) -> Vec<Example> {
    parse_examples(page, read_blocks(page))
}

/// The examples between the second-level heading `heading` of `page` and the next one.
pub fn get_section_examples(page: &str, heading: &str) -> Vec<Example> {
    let text = fs::read_to_string(get_workspace_root().join(page)).unwrap();
    let section = text.split("\n## ").find(|section| section.lines().next() == Some(heading));
    let section = section.unwrap_or_else(|| panic!("{page} has no section {heading:?}"));
    let examples = parse_examples(page, parse_blocks(section));
    assert!(!examples.is_empty(), "the section {heading:?} of {page} has no example");
    examples
}

fn parse_examples(page: &str, blocks: Vec<(String, String)>) -> Vec<Example> {
    let mut examples = Vec::new();
    for (language, text) in blocks {
        match &*language {
            "sh" => {
                let text = text.replace("\\\n", "");
                let lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
                examples
                    .extend(lines.map(|line| Example { command: line.to_owned(), output: None }));
            }
            "console" => {
                for entry in format!("\n{text}").split("\n$ ").skip(1) {
                    let (command, output) = entry.split_once('\n').unzip();
                    let command = command.unwrap_or(entry).to_owned();
                    examples.push(Example { command, output: output.map(str::to_owned) });
                }
            }
            "yaml" | "text" => {}
            _ => panic!("{page} has a block of the unknown kind {language:?}"),
        }
    }
    examples
}
