//! Protocol Buffers, by an action's message type. Values are as in Protobuf's JSON mapping, but fields keep
//! the names of the `.proto` file, 64-bit integers are numbers, and a default is spelled out.

mod read;
mod scan;
mod write;

use prost::Message;
use prost_reflect::{DynamicMessage, MessageDescriptor};

use super::codec::{Budget, Codec};
use super::value::{Fault, Result, Value};

impl Codec for MessageDescriptor {
    fn read(&self, bytes: &[u8], budget: Budget) -> Result<Value> {
        budget.lend(|budget| scan::message(self, bytes, budget))?;
        let message = DynamicMessage::decode(self.clone(), bytes).map_err(Fault::new)?;
        read::message(&message, budget)
    }

    fn write(&self, value: &Value, _: Budget) -> Result<Vec<u8>> {
        Ok(write::message(self, value)?.encode_to_vec())
    }
}

/// How a message looks as a value. Most are objects, but not the well-known types.
enum Form {
    Object,
    /// A string, such as a time in RFC 3339.
    Spelled,
    /// The value of its only field.
    Wrapper,
    /// `google.protobuf.Value`, which has a field for each kind of value.
    Dynamic,
}

fn form(message: &MessageDescriptor) -> Form {
    match message.full_name().strip_prefix("google.protobuf.") {
        Some("Timestamp" | "Duration" | "FieldMask") => Form::Spelled,
        Some(
            "Struct" | "ListValue" | "BoolValue" | "StringValue" | "BytesValue" | "Int32Value" | "Int64Value"
            | "UInt32Value" | "UInt64Value" | "FloatValue" | "DoubleValue",
        ) => Form::Wrapper,
        Some("Value") => Form::Dynamic,
        _ => Form::Object,
    }
}

fn not_valid(message: &MessageDescriptor) -> Fault {
    Fault::new(format!("not a valid {}", message.full_name()))
}

fn missing() -> Fault {
    Fault::new("the field is required")
}
