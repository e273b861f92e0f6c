//! Reads a request's JSON so that every complaint names its field. A null counts as nothing.

use std::fmt::Display;
use std::ops::RangeInclusive;

use dsc_text::excerpt;
use serde_json::Value;

use crate::error::{ApiError, Result};

/// A place in a request, and what is there.
#[derive(Clone)]
pub(crate) struct Field<'a> {
    pub(crate) value: Option<&'a Value>,
    pub(crate) place: String,
}

impl<'a> Field<'a> {
    pub(crate) fn root(body: &'a Value) -> Result<Self> {
        match body.is_object() {
            true => Ok(Self { value: Some(body), place: String::new() }),
            false => Err(ApiError::invalid("the body must be a JSON object")),
        }
    }

    pub(crate) fn get(&self, key: &str) -> Self {
        let value = self.value.and_then(|value| value.get(key)).filter(|value| !value.is_null());
        Self { value, place: if self.place.is_empty() { key.into() } else { format!("{}.{key}", self.place) } }
    }

    /// The first of two spellings that is there.
    pub(crate) fn either(&self, key: &str, other: &str) -> Self {
        Some(self.get(other)).filter(|other| other.is_given() && !self.get(key).is_given()).unwrap_or(self.get(key))
    }

    pub(crate) fn is_given(&self) -> bool {
        self.value.is_some()
    }

    pub(crate) fn as_str(&self) -> Option<&'a str> {
        self.value?.as_str()
    }

    /// Itself, unless it is something other than an object.
    pub(crate) fn object(self) -> Result<Self> {
        self.read("an object", Value::as_object).map(|_| self)
    }

    pub(crate) fn items(&self) -> Result<impl Iterator<Item = Self>> {
        let items = self.read("an array", Value::as_array)?.into_iter().flatten().enumerate();
        Ok(items.map(|(index, item)| Self { value: Some(item), place: format!("{}[{index}]", self.place) }))
    }

    /// Its items if it is an array, and else itself, if it is there.
    pub(crate) fn one_or_many(&self) -> Vec<Self> {
        self.items().map_or_else(|_| vec![self.clone()], Iterator::collect)
    }

    pub(crate) fn text(&self) -> Result<Option<&'a str>> {
        self.read("a string", Value::as_str)
    }

    pub(crate) fn required_text(&self) -> Result<&'a str> {
        self.as_str().ok_or_else(|| self.bad("a string"))
    }

    pub(crate) fn flag(&self) -> Result<Option<bool>> {
        self.read("true or false", Value::as_bool)
    }

    pub(crate) fn number(&self, range: RangeInclusive<f64>) -> Result<Option<f32>> {
        let expected = format_args!("a number from {} to {}", range.start(), range.end());
        self.read(expected, |value| value.as_f64().filter(|number| range.contains(number)).map(|number| number as f32))
    }

    /// Takes `2.0` as well as `2`. Past the range of its type, a number counts as the largest.
    pub(crate) fn count(&self, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        let expected = match *range.end() {
            usize::MAX => format!("a whole number, {} or more", range.start()),
            most => format!("a whole number from {} to {most}", range.start()),
        };
        let whole = |value: &Value| value.as_f64().filter(|number| number.fract() == 0.0 && *number >= 0.0);
        self.read(expected, |value| whole(value).map(|number| number as usize).filter(|count| range.contains(count)))
    }

    pub(crate) fn read<T>(
        &self,
        expected: impl Display,
        read: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        self.value.map(|value| read(value).ok_or_else(|| self.bad(expected))).transpose()
    }

    /// Refuses what would change the answer and is not implemented, unless it is the default or is empty.
    pub(crate) fn refuse_unless(&self, default: &Value) -> Result<()> {
        let is_default = |value: &Value| match value {
            Value::Number(number) => number.as_f64() == default.as_f64(),
            Value::Array(items) if items.is_empty() => true,
            Value::Object(fields) if fields.is_empty() => true,
            _ => value == default,
        };
        match self.value {
            Some(value) if !is_default(value) => Err(self.unsupported("leave it out")),
            _ => Ok(()),
        }
    }

    pub(crate) fn unsupported(&self, advice: &str) -> ApiError {
        self.refusal(&format!(", which dsc does not support; {advice}")).coded("unsupported_parameter")
    }

    pub(crate) fn bad(&self, expected: impl Display) -> ApiError {
        self.refusal(&format!("; it must be {expected}"))
    }

    fn refusal(&self, complaint: &str) -> ApiError {
        let message = |found: &str| format!("{} is {found}{complaint}", self.place);
        let refusal = ApiError::invalid(message(&excerpt(self.value))).about(&self.place);
        // A value may be part of a prompt, so the log is told only what kind it is of. A `type` is the protocol's own word.
        match self.value {
            Some(Value::String(_)) if self.place.ends_with(".type") => refusal,
            Some(Value::String(_)) => refusal.logged_as(message("a string")),
            Some(Value::Number(_)) => refusal.logged_as(message("a number")),
            Some(Value::Array(_)) => refusal.logged_as(message("an array")),
            Some(Value::Object(_)) => refusal.logged_as(message("an object")),
            Some(Value::Null | Value::Bool(_)) | None => refusal,
        }
    }
}
