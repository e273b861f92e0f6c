//! Fuzzes the parser of the IR. A text must either be refused, or print as text that parses to the same program.
#![no_main]

use std::collections::BTreeMap;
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
    // Whatever a user's file may hold must also parse once it is printed, with its named sizes resolved.
    if let Ok((program, _)) = Program::from_source(text, &BTreeMap::from([("hidden", 32)])) {
        assert_eq!(Program::from_source(&program.to_string(), &BTreeMap::new()).unwrap().0, program);
    }
});
