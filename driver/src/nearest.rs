//! Suggests names in place of one that is unknown.

use std::collections::BTreeSet;

const SUGGESTED: usize = 3;

/// The most characters of a name that are compared. No known name is longer, and comparing takes time in proportion to
/// the length.
const LONGEST: usize = 200;

/// A clause for an error message, which suggests the few names in `known` that are most like `name`.
pub fn nearest_names(name: &str, known: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let name: String = name.to_lowercase().chars().take(LONGEST).collect();
    let mut known = Vec::from_iter(BTreeSet::from_iter(known.into_iter().map(|it| it.as_ref().to_owned())));
    let likeness =
        |other: &str| strsim::normalized_damerau_levenshtein(&name, other) + f64::from(other.contains(&name));
    known.sort_by(|a, b| likeness(b).total_cmp(&likeness(a)));
    match &Vec::from_iter(known.iter().take(SUGGESTED).map(|it| format!("`{it}`")))[..] {
        [] => "there is none".to_owned(),
        [only] => format!("the only one is {only}"),
        nearest => format!("the nearest are {}", nearest.join(", ")),
    }
}
