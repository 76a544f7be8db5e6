//! Text from clients and replicas, made safe for a terminal that shows it.

/// Control characters, and the marks that reorder or break the text around them.
fn controls_a_terminal(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` as one line that a terminal only displays. Each character that it would obey is written
/// as JSON writes it, so one line of JSON keeps its meaning.
pub fn inert(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if controls_a_terminal(c) {
            escaped += &format!("\\u{:04x}", u32::from(c));
        } else {
            escaped.push(c);
        }
    }
    escaped
}
