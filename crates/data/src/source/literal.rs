//! A list or an object inside a cell of text: JSON, or what Python prints, as `to_csv` writes it.
//!
//! A data frame that came from Parquet or `datasets` holds NumPy arrays, which print without commas. No library reads
//! those, and the grammar is small.

use serde_json::{Map, Value};

const MAX_DEPTH: usize = 64;

/// Why text is no literal, worded to follow "text that".
#[derive(Debug, PartialEq)]
pub(crate) enum Fault {
    /// At this character, from one.
    Malformed(usize),
    Shortened,
}

impl std::fmt::Display for Fault {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Malformed(at) => write!(formatter, "is neither JSON nor a Python literal, at its character {at}"),
            Self::Shortened => write!(formatter, "NumPy shortened with `...`; save the data as JSON or Parquet"),
        }
    }
}

pub(crate) fn parse(text: &str) -> Result<Value, Fault> {
    // JSON has escapes that Python reads otherwise: `\/` and surrogate pairs.
    serde_json::from_str(text).or_else(|_| {
        let mut parser = Parser { rest: text };
        match parser.value(0) {
            Some(value) if parser.rest.trim().is_empty() => Ok(value),
            _ if parser.rest.starts_with("...") => Err(Fault::Shortened),
            _ => Err(Fault::Malformed(text[..text.len() - parser.rest.len()].chars().count() + 1)),
        }
    })
}

/// After a failure, `rest` starts at the fault.
struct Parser<'a> {
    rest: &'a str,
}

impl Parser<'_> {
    /// Passes `token`, if it comes next.
    fn takes(&mut self, token: &str) -> bool {
        self.rest = self.rest.trim_start();
        self.rest.strip_prefix(token).inspect(|rest| self.rest = rest).is_some()
    }

    fn value(&mut self, depth: usize) -> Option<Value> {
        if depth > MAX_DEPTH {
            None
        } else if self.takes("[") {
            self.items("]", depth)
        } else if self.takes("(") {
            self.items(")", depth)
        } else if self.takes("{") {
            self.entries(depth)
        } else if ["array(", "list(", "np.int64(", "np.float64(", "np.str_("].iter().any(|call| self.takes(call)) {
            let value = self.value(depth + 1)?;
            // What follows is the `dtype`.
            self.rest = self.rest.split_once(')')?.1;
            Some(value)
        } else if self.rest.starts_with(['\'', '"']) {
            self.string().map(Value::String)
        } else {
            self.word()
        }
    }

    fn items(&mut self, end: &str, depth: usize) -> Option<Value> {
        let mut items = Vec::new();
        while !self.takes(end) {
            items.push(self.value(depth + 1)?);
            self.takes(",");
        }
        Some(items.into())
    }

    fn entries(&mut self, depth: usize) -> Option<Value> {
        let mut entries = Map::new();
        while !self.takes("}") {
            let key = self.value(depth + 1)?;
            self.takes(":").then_some(())?;
            let value = self.value(depth + 1)?;
            entries.insert(key.as_str().map_or_else(|| key.to_string(), Into::into), value);
            self.takes(",");
        }
        Some(entries.into())
    }

    fn word(&mut self) -> Option<Value> {
        let end = self.rest.find(|letter: char| !letter.is_ascii_alphanumeric() && !"+-.".contains(letter));
        let (word, rest) = self.rest.split_at(end.unwrap_or(self.rest.len()));
        let value = match word {
            "None" | "null" => Value::Null,
            "True" | "true" => true.into(),
            "False" | "false" => false.into(),
            // `nan` becomes null.
            _ => word.parse::<i64>().map(Value::from).or_else(|_| word.parse::<f64>().map(Value::from)).ok()?,
        };
        self.rest = rest;
        Some(value)
    }

    fn string(&mut self) -> Option<String> {
        let quote = self.rest.chars().next()?;
        let (mut text, mut rest) = (String::new(), &self.rest[1..]);
        loop {
            let (plain, special) = rest.split_at(rest.find([quote, '\\'])?);
            text.push_str(plain);
            let Some(escape) = special.strip_prefix('\\') else {
                self.rest = &special[1..];
                return Some(text);
            };
            let code = |digits: usize| {
                Some((char::from_u32(u32::from_str_radix(escape.get(1..=digits)?, 16).ok()?)?, 1 + digits))
            };
            // These are all that `repr` writes.
            let (letter, length) = match escape.chars().next()? {
                'n' => ('\n', 1),
                'r' => ('\r', 1),
                't' => ('\t', 1),
                'x' => code(2)?,
                'u' => code(4)?,
                'U' => code(8)?,
                itself @ ('\\' | '\'' | '"') => (itself, 1),
                _ => return None,
            };
            text.push(letter);
            rest = &escape[length..];
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn python_and_numpy_read_as_the_json_would() {
        let expected = json!([{"a": "it's\n\"é\"\u{a0}\\", "b": [1, -2.5], "c": null}, {"d": true, "e": []}]);
        let python = r#"[{'a': 'it\'s\n"é"\xa0\\', 'b': (1, -2.5), 'c': None}, {"d": True, 'e': []}]"#;
        let numpy = "[{'a': 'it\\'s\\n\"é\"\\xa0\\\\', 'b': array([ 1, -2.5]), 'c': nan}\n \
                     {'d': True, 'e': array([], dtype=object)}]";
        for text in [python, numpy, &expected.to_string()] {
            assert_eq!(parse(text).unwrap(), expected, "{text}");
        }
        assert_eq!(parse("[   5 -100\n  7]").unwrap(), json!([5, -100, 7]));
    }

    #[test]
    fn faults_say_where_and_why() {
        assert_eq!(parse("[1 2 3 ... 7 8 9]"), Err(Fault::Shortened));
        assert_eq!(parse("['é', oops]"), Err(Fault::Malformed(7)));
        for text in ["[1] more", "['open", "[{'a' 1}]", "['\\", &"[".repeat(100_000)] {
            assert!(matches!(parse(text), Err(Fault::Malformed(_))), "{text:.20}");
        }
    }
}
