//! Deserialises a request's JSON with serde, so that every error names the path of the field at fault.
//!
//! A request is not deserialised in one call. Its parts, blocks and items take their shape from their `type`, and serde
//! loses the path within such a tagged enum. So a reader walks to each as a [`Node`], and parses it as the struct for
//! its type. A null counts as an absent field.

use std::fmt::Display;
use std::ops::RangeInclusive;

use dsc_text::{Mismatch, excerpt};
use serde::Deserialize;
use serde_json::Value;

use crate::error::{ApiError, Result};

/// A value within a request, with its path, such as `messages[0].content`.
#[derive(Clone)]
pub(crate) struct Node<'a> {
    /// The value, which is null if it is absent.
    pub(crate) value: &'a Value,
    pub(crate) path: String,
}

impl<'a> Node<'a> {
    pub(crate) fn root(body: &'a Value) -> Result<Self> {
        match body.is_object() {
            true => Ok(Self { value: body, path: String::new() }),
            false => Err(ApiError::invalid("the body must be a JSON object")),
        }
    }

    pub(crate) fn parse<T: Deserialize<'a>>(&self) -> Result<T> {
        dsc_text::deserialize(self.value, &self.path)
            .map_err(|Mismatch { path, found, expected }| Self { value: found, path }.bad(expected))
    }

    pub(crate) fn get(&self, key: &str) -> Self {
        let path = if self.path.is_empty() { key.into() } else { format!("{}.{key}", self.path) };
        Self { value: &self.value[key], path }
    }

    /// This node, or `other` if only that is given.
    pub(crate) fn or(self, other: Self) -> Self {
        if other.is_given() && !self.is_given() { other } else { self }
    }

    /// The items of an array. An absent array has none.
    pub(crate) fn items(&self) -> Result<impl Iterator<Item = Self>> {
        let items: &[Value] = match self.value {
            Value::Null => &[],
            Value::Array(items) => items,
            _ => return Err(self.bad("an array")),
        };
        Ok(items.iter().enumerate().map(|(index, value)| Self { value, path: format!("{}[{index}]", self.path) }))
    }

    /// The items of an array, or else the value as the only item.
    pub(crate) fn one_or_many(&self) -> Vec<Self> {
        self.items().map_or_else(|_| vec![self.clone()], Iterator::collect)
    }

    pub(crate) fn is_given(&self) -> bool {
        !self.value.is_null()
    }

    /// The `type` of an object, if that is a string.
    pub(crate) fn tag(&self) -> Option<&'a str> {
        self.value["type"].as_str()
    }

    /// Refuses a field that would change the answer and is not implemented, unless it has its `default` or is empty.
    pub(crate) fn refuse_unless(&self, default: &Value) -> Result<()> {
        let is_default = match self.value {
            Value::Null => true,
            Value::Number(number) => number.as_f64() == default.as_f64(),
            Value::Array(items) if items.is_empty() => true,
            Value::Object(fields) if fields.is_empty() => true,
            value => value == default,
        };
        if is_default { Ok(()) } else { Err(self.unsupported("leave it out")) }
    }

    /// The error for a value that the API allows and dsc does not implement.
    pub(crate) fn unsupported(&self, advice: &str) -> ApiError {
        self.error(&format!(", which dsc does not support; {advice}")).coded("unsupported_parameter")
    }

    /// The error for a value that is not what is `expected`.
    pub(crate) fn bad(&self, expected: impl Display) -> ApiError {
        self.error(&format!("; it must be {expected}"))
    }

    fn error(&self, complaint: &str) -> ApiError {
        let message = |found: &str| format!("{} is {found}{complaint}", self.path);
        let error = ApiError::invalid(message(&excerpt(self.is_given().then_some(self.value)))).about(&self.path);
        // A value may be part of a prompt, so the log gets only its JSON type. A `type` is the protocol's own word.
        match self.value {
            Value::String(_) if self.path.ends_with(".type") => error,
            Value::String(_) => error.logged_as(message("a string")),
            Value::Number(_) => error.logged_as(message("a number")),
            Value::Array(_) => error.logged_as(message("an array")),
            Value::Object(_) => error.logged_as(message("an object")),
            Value::Null | Value::Bool(_) => error,
        }
    }
}

/// A whole number from `MIN` to `MAX`, which may be written `2.0`. One that is too large for `usize` saturates.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub(crate) struct Count<const MIN: usize, const MAX: usize = { usize::MAX }>(pub(crate) usize);

impl<const MIN: usize, const MAX: usize> TryFrom<Value> for Count<MIN, MAX> {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let whole = value.as_f64().filter(|number| number.fract() == 0.0 && *number >= 0.0);
        let count = whole.map(|number| number as usize).filter(|count| (MIN..=MAX).contains(count));
        count.map(Self).ok_or_else(|| match MAX {
            usize::MAX => format!("a whole number, {MIN} or more"),
            _ => format!("a whole number from {MIN} to {MAX}"),
        })
    }
}

/// A number from `MIN` to `MAX`.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub(crate) struct Number<const MIN: i32, const MAX: i32>(pub(crate) f32);

impl<const MIN: i32, const MAX: i32> TryFrom<Value> for Number<MIN, MAX> {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        number_in(&value, MIN.into()..=MAX.into()).map(Self)
    }
}

/// Reads a number within `range`. The error says what is expected.
pub(crate) fn number_in(value: &Value, range: RangeInclusive<f64>) -> Result<f32, String> {
    let number = value.as_f64().filter(|number| range.contains(number));
    number.map(|number| number as f32).ok_or_else(|| format!("a number from {} to {}", range.start(), range.end()))
}
