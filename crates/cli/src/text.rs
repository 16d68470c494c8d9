//! Keeping text from a model file inert wherever it is shown.

/// Escapes what a terminal would act on or hide: controls, line breaks, direction overrides.
pub fn printable(text: &str) -> String {
    const KEPT: [char; 3] = ['"', '\'', '\\'];
    let escape = |piece: &str| {
        let body = piece.trim_end_matches(KEPT);
        format!("{}{}", body.escape_debug(), &piece[body.len()..])
    };
    text.split_inclusive(KEPT).map(escape).collect()
}

/// A code span that nothing in `text` can end, and that stays in its table cell.
pub fn markdown_code(text: &str) -> String {
    if text.is_empty() {
        return String::new();
    }
    format!("`{}`", printable(text).replace('`', r"\u{60}").replace('|', r"\u{7c}"))
}

/// A field that no spreadsheet takes for a formula.
pub fn csv_text(text: &str) -> String {
    let text = printable(text);
    if text.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{text}") } else { text }
}

/// The same JSON in ASCII, since `serde_json` leaves C1 controls and direction overrides raw.
pub fn ascii_json(json: &str) -> String {
    let mut ascii = String::with_capacity(json.len());
    for unit in json.encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => ascii.push(byte.into()),
            _ => ascii += &format!("\\u{unit:04x}"),
        }
    }
    ascii
}
