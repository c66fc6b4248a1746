//! Spark's type names, such as `decimal(12,2)` and `array<string>`.

use std::fmt::{self, Display};
use std::str::FromStr;
use std::sync::Arc;

use super::{DataType, SchemaField};

/// The deepest nesting of arrays, maps and structs that a name may have.
const MAX_TYPE_DEPTH: u32 = 64;

/// The first name of each type is the one displayed.
const SCALAR_NAMES: [(&str, DataType); 15] = [
    ("boolean", DataType::Boolean),
    ("tinyint", DataType::Byte),
    ("byte", DataType::Byte),
    ("smallint", DataType::Short),
    ("short", DataType::Short),
    ("int", DataType::Int),
    ("integer", DataType::Int),
    ("bigint", DataType::Long),
    ("long", DataType::Long),
    ("float", DataType::Float),
    ("double", DataType::Double),
    ("date", DataType::Date),
    ("timestamp", DataType::Timestamp),
    ("string", DataType::String),
    ("binary", DataType::Binary),
];

fn is_identifier_char(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

impl Display for DataType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Decimal { precision, scale } => write!(formatter, "decimal({precision},{scale})"),
            Self::Array(item_type) => write!(formatter, "array<{item_type}>"),
            Self::Map(entry_types) => write!(formatter, "map<{},{}>", entry_types[0], entry_types[1]),
            Self::Struct(fields) => {
                let fields = fields.iter().map(|SchemaField { name, data_type }| {
                    if !name.is_empty() && name.chars().all(is_identifier_char) {
                        format!("{name}:{data_type}")
                    } else {
                        format!("`{}`:{data_type}", name.replace('`', "``"))
                    }
                });
                write!(formatter, "struct<{}>", Vec::from_iter(fields).join(","))
            }
            _ => {
                let index = SCALAR_NAMES.iter().position(|(_, data_type)| data_type == self);
                formatter.write_str(SCALAR_NAMES[index.expect("every scalar type has a name")].0)
            }
        }
    }
}

impl FromStr for DataType {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parser = TypeParser(text);
        parser.parse_type(0).filter(|_| parser.0.trim().is_empty()).ok_or_else(|| {
            format!("`{text}` is not a type name such as `bigint`, `decimal(12,2)` or `array<string>`")
        })
    }
}

impl From<DataType> for String {
    fn from(data_type: DataType) -> Self {
        data_type.to_string()
    }
}

impl TryFrom<String> for DataType {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// The text that remains to be parsed.
struct TypeParser<'a>(&'a str);

impl<'a> TypeParser<'a> {
    fn skip_symbol(&mut self, symbol: char) -> Option<()> {
        self.0 = self.0.trim_start().strip_prefix(symbol)?;
        Some(())
    }

    fn parse_word(&mut self) -> &'a str {
        let text = self.0.trim_start();
        self.0 = text.trim_start_matches(is_identifier_char);
        &text[..text.len() - self.0.len()]
    }

    fn parse_field_name(&mut self) -> Option<String> {
        if self.skip_symbol('`').is_none() {
            return Some(self.parse_word().to_owned()).filter(|name| !name.is_empty());
        }
        let mut name = String::new();
        loop {
            let (part, remaining_text) = self.0.split_once('`')?;
            name.push_str(part);
            self.0 = remaining_text;
            let Some(remaining_text) = remaining_text.strip_prefix('`') else { return Some(name) };
            name.push('`');
            self.0 = remaining_text;
        }
    }

    fn parse_decimal_parameters(&mut self) -> Option<DataType> {
        let (mut precision, mut scale) = (10, 0);
        if self.skip_symbol('(').is_some() {
            precision = self.parse_word().parse().ok()?;
            if self.skip_symbol(',').is_some() {
                scale = self.parse_word().parse().ok()?;
            }
            self.skip_symbol(')')?;
        }
        ((1..=DataType::MAX_PRECISION).contains(&precision) && scale <= precision)
            .then_some(DataType::Decimal { precision, scale })
    }

    fn parse_type(&mut self, depth: u32) -> Option<DataType> {
        let name = self.parse_word().to_ascii_lowercase();
        if let Some((_, data_type)) = SCALAR_NAMES.into_iter().find(|(scalar_name, _)| *scalar_name == name) {
            return Some(data_type);
        }
        if name == "decimal" {
            return self.parse_decimal_parameters();
        }
        self.skip_symbol('<').filter(|()| depth < MAX_TYPE_DEPTH)?;
        let data_type = match name.as_str() {
            "array" => DataType::array(self.parse_type(depth + 1)?),
            "map" => {
                let key_type = self.parse_type(depth + 1)?;
                self.skip_symbol(',')?;
                DataType::Map(Arc::new([key_type, self.parse_type(depth + 1)?]))
            }
            "struct" => {
                let mut fields = Vec::new();
                while fields.is_empty() || self.skip_symbol(',').is_some() {
                    let name = self.parse_field_name()?;
                    self.skip_symbol(':')?;
                    fields.push(SchemaField { name, data_type: self.parse_type(depth + 1)? });
                }
                DataType::Struct(fields.into())
            }
            _ => return None,
        };
        self.skip_symbol('>').map(|()| data_type)
    }
}
