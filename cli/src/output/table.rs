//! Tables in kubectl's layout.

use super::text::escape_unprintable;

const COLUMN_GAP: usize = 3;

/// Rows of escaped cells, aligned in columns.
pub struct Table {
    rows: Vec<Vec<String>>,
    widths: Vec<usize>,
    /// The number of leading columns that are not rendered.
    hidden_column_count: usize,
}

impl Table {
    /// Creates a table whose first row is `headers`.
    pub fn new(headers: &[&str]) -> Self {
        let mut table =
            Self { rows: Vec::new(), widths: vec![0; headers.len()], hidden_column_count: 0 };
        table.push(headers);
        table
    }

    /// Creates a table with a leading NAMESPACE column, which is rendered only if `all_namespaces`
    /// is set.
    pub fn namespaced(headers: &[&str], all_namespaces: bool) -> Self {
        let table = Self::new(&[&["NAMESPACE"], headers].concat());
        Self { hidden_column_count: usize::from(!all_namespaces), ..table }
    }

    /// Escapes `cells` and appends them as a row.
    pub fn push(&mut self, cells: &[&str]) {
        let cells: Vec<_> = cells.iter().map(|cell| escape_unprintable(cell)).collect();
        for (width, cell) in self.widths.iter_mut().zip(&cells) {
            *width = cell.chars().count().max(*width);
        }
        self.rows.push(cells);
    }

    /// Returns one line for each row, without trailing spaces.
    pub fn render(&self) -> String {
        let render_line = |row: &Vec<String>| {
            let cells = row.iter().zip(&self.widths).skip(self.hidden_column_count);
            let line: String =
                cells.map(|(cell, width)| format!("{cell:0$}", width + COLUMN_GAP)).collect();
            format!("{}\n", line.trim_end())
        };
        self.rows.iter().map(render_line).collect()
    }

    /// Renders and removes the rows. Column widths are kept for later rows.
    pub fn drain(&mut self) -> String {
        let text = self.render();
        self.rows.clear();
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn aligns_columns_and_escapes_newlines() {
        let mut table = Table::namespaced(&["NAME", "NOTE"], false);
        table.push(&["shop", "a\nlong", ""]);
        assert_eq!(table.drain(), "NAME      NOTE\na\\nlong\n");
        table.push(&["shop", "b", "c"]);
        assert_eq!(table.drain(), "b         c\n");
    }
}
