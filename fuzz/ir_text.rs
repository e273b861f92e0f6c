//! Text is refused, or else it prints as text that reads the same.
#![no_main]

use std::fmt::{Debug, Display};
use std::str::FromStr;

use dsc_ir::{Function, Program};

fn round_trip<T: FromStr<Err: Debug> + Display>(text: &str) {
    if let Ok(printed) = text.parse::<T>().map(|parsed| parsed.to_string()) {
        assert_eq!(printed.parse::<T>().unwrap().to_string(), printed);
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    round_trip::<Program>(text);
    round_trip::<Function>(text);
});
