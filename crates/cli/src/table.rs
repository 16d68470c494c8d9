//! Every command's result is one table, in Markdown, CSV or JSON.

use crate::text;
use anyhow::{Result, anyhow};
use serde::{Serialize, Serializer};
use serde_json::Value;
use std::io::{self, ErrorKind, Write};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Output {
    Md,
    Csv,
    Json,
}

/// A value for programs, and its Markdown for people.
#[derive(Default)]
pub struct Cell {
    value: Value,
    markdown: String,
}

/// A column's name, and how to get its cell from a row.
pub type Column<Row> = (&'static str, fn(&Row) -> Cell);

impl Cell {
    /// Text that Kukri wrote.
    pub fn text(text: impl ToString) -> Cell {
        Cell::shown_as(text.to_string(), text.to_string())
    }

    /// Text from a file, which may hold anything.
    pub fn foreign(text: &str) -> Cell {
        Cell::shown_as(text, text::markdown_code(text))
    }

    pub fn integer(value: impl Into<Value> + ToString + Copy) -> Cell {
        Cell::shown_as(value, value.to_string())
    }

    pub fn decimal(value: f64, places: usize) -> Cell {
        Cell::shown_as(value, format!("{value:.places$}"))
    }

    /// A failure stands out.
    pub fn verdict(yes: bool) -> Cell {
        Cell::shown_as(yes, if yes { "yes" } else { "NO" }.into())
    }

    pub fn shown_as(value: impl Into<Value>, markdown: String) -> Cell {
        Cell { value: value.into(), markdown }
    }

    /// Empty where the column does not apply to the row.
    pub fn optional<T>(value: Option<T>, cell: impl FnOnce(T) -> Cell) -> Cell {
        value.map(cell).unwrap_or_default()
    }
}

impl Output {
    /// Writes the table to standard output. A reader that has left, such as `head`, is no error.
    pub fn print<Row>(self, columns: &[Column<Row>], rows: &[Row]) -> Result<()> {
        let names: Vec<&str> = columns.iter().map(|&(name, _)| name).collect();
        let rows: Vec<Vec<Cell>> = rows.iter().map(|row| columns.iter().map(|(_, cell)| cell(row)).collect()).collect();
        let table = match self {
            Output::Md => markdown(&names, &rows),
            Output::Csv => csv(&names, &rows)?,
            Output::Json => json(&names, &rows)?,
        };
        write(&table).map(drop)
    }

    /// Writes lines after a table: below it in Markdown, and to standard error where programs read the table.
    pub fn append(self, lines: &str) -> Result<()> {
        if self == Output::Md {
            write(&format!("\n{lines}\n"))?;
        } else {
            let _ = writeln!(io::stderr(), "{lines}");
        }
        Ok(())
    }

    /// Prints and returns the rows that `measure` adds. They are worth printing even if a later one cannot run.
    pub fn print_as_far_as<Row>(
        self,
        columns: &[Column<Row>],
        measure: impl FnOnce(&mut Vec<Row>) -> Result<()>,
    ) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        let outcome = measure(&mut rows);
        if !rows.is_empty() {
            self.print(columns, &rows)?;
        }
        outcome.map(|()| rows)
    }
}

/// Writes to standard output at once, and returns whether anyone still reads it.
pub fn write(text: &str) -> Result<bool> {
    let mut stdout = io::stdout();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(anyhow!("cannot write the result: {error}: check where standard output goes")),
    }
}

/// Columns that apply to no row are left out, and numbers are aligned to the right.
fn markdown(names: &[&str], rows: &[Vec<Cell>]) -> String {
    /// A longer cell overflows its column rather than widen every row.
    const MAX_WIDTH: usize = 80;
    let mut lines = vec![String::from("|"); rows.len() + 2];
    for (column, name) in names.iter().enumerate() {
        let cells = || rows.iter().map(|row| &row[column]);
        if !rows.is_empty() && cells().all(|cell| cell.markdown.is_empty()) {
            continue;
        }
        let width =
            cells().map(|cell| cell.markdown.chars().count()).fold(name.len().max(3), usize::max).min(MAX_WIDTH);
        let numeric = cells().all(|cell| cell.value.is_number() || cell.value.is_null());
        let rule = "-".repeat(width - 1) + if numeric { ":" } else { "-" };
        let texts = [name, rule.as_str()].into_iter().chain(cells().map(|cell| cell.markdown.as_str()));
        for (line, text) in lines.iter_mut().zip(texts) {
            *line += &if numeric { format!(" {text:>width$} |") } else { format!(" {text:<width$} |") };
        }
    }
    lines.join("\n") + "\n"
}

fn csv(names: &[&str], rows: &[Vec<Cell>]) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(names)?;
    for row in rows {
        writer.write_record(row.iter().map(|cell| match &cell.value {
            Value::Null => String::new(),
            Value::String(string) => text::csv_text(string),
            other => text::printable(&other.to_string()),
        }))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

fn json(names: &[&str], rows: &[Vec<Cell>]) -> Result<String> {
    /// Keeps the columns' order, which a `serde_json::Map` would not.
    struct Object<'a>(&'a [&'a str], &'a [Cell]);

    impl Serialize for Object<'_> {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            serializer.collect_map(self.0.iter().zip(self.1.iter().map(|cell| &cell.value)))
        }
    }

    let objects: Vec<Object> = rows.iter().map(|row| Object(names, row)).collect();
    Ok(text::ascii_json(&serde_json::to_string_pretty(&objects)?) + "\n")
}
