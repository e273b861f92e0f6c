//! Jinja as transformers sets it up for chat templates, with limits, since a checkpoint is not trusted.

use std::error::Error as _;
use std::fmt::Write as _;
use std::io;

use chrono::{DateTime, FixedOffset, Local};
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, Value};
use serde::{Deserialize, Serialize};

use super::{methods, python};
use crate::confine::{self, Job};

/// The most steps that rendering may take. DeepSeek's templates take about a hundred per message.
const MAX_STEPS: u64 = 10_000_000;
const MAX_OUTPUT_MIB: usize = 64;

#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub(crate) enum Failure {
    /// The template called `raise_exception` with this message.
    Raised(String),
    Broken(String),
}

/// Renders in a worker process. Compiling is confined too, since it works out constant expressions.
pub(super) fn render(source: &str, variables: Value) -> Result<String, Failure> {
    let variables = serde_json::to_value(variables).map_err(|error| Failure::Broken(error.to_string()))?;
    let job = Job::Render(Rendering::new(source, variables));
    confine::with_worker(|worker| worker.run(&job)).map_err(|stopped| Failure::Broken(stopped.to_string()))?
}

/// All that a worker needs to render a template.
#[derive(Deserialize, Serialize)]
pub(crate) struct Rendering {
    source: String,
    variables: serde_json::Value,
    /// The local time, as RFC 3339 writes it. Finding the time zone takes a lock, which a forked worker may not.
    now: String,
}

impl Rendering {
    pub(crate) fn new(source: &str, variables: serde_json::Value) -> Self {
        Self { source: replace_generation_tags(source), variables, now: Local::now().to_rfc3339() }
    }

    /// Only a worker may call this, as nothing here limits time or memory.
    pub(crate) fn run(self) -> Result<String, Failure> {
        let now = DateTime::parse_from_rfc3339(&self.now).map_err(|error| Failure::Broken(error.to_string()))?;
        let (environment, mut output) = (environment(now), LimitedOutput(Vec::new()));
        environment
            .template_from_named_str("template", &self.source)?
            .render_captured_to(&self.variables, &mut output)?;
        String::from_utf8(output.0).map_err(|error| Failure::Broken(error.to_string()))
    }
}

fn environment<'source>(now: DateTime<FixedOffset>) -> Environment<'source> {
    let mut env = Environment::new();
    env.set_trim_blocks(true);
    env.set_lstrip_blocks(true);
    env.set_fuel(Some(MAX_STEPS));
    env.set_unknown_method_callback(methods::call);
    env.set_formatter(|output, _, value| Ok(output.write_str(&python::str(value)?)?));
    env.add_filter("string", python::str);
    env.add_filter("tojson", python::tojson);
    env.add_function("raise_exception", raise_exception);
    env.add_function("strftime_now", move |format: &str| strftime(now, format));
    // Jinja and minijinja disagree here about none, strings and maps.
    env.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    env.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::String)
    });
    env
}

/// `{% generation %}` marks the assistant's text for training and renders as its body. A block that is always
/// taken does the same, and keeps the tag's effect on the white space around it.
fn replace_generation_tags(source: &str) -> String {
    let tags = source.split_inclusive("%}").map(|chunk| {
        let Some((before, tag)) = chunk.rsplit_once("{%") else { return chunk.into() };
        match tag.trim_matches(|c: char| c.is_whitespace() || "-+%}".contains(c)) {
            word @ "generation" => format!("{before}{{%{}", tag.replace(word, "if true")),
            word @ "endgeneration" => format!("{before}{{%{}", tag.replace(word, "endif")),
            _ => chunk.into(),
        }
    });
    tags.collect()
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Raised(String);

fn raise_exception(message: String) -> Result<Value, Error> {
    Err(Error::from(ErrorKind::InvalidOperation).with_source(Raised(message)))
}

fn strftime(time: DateTime<FixedOffset>, format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", time.format(format))
        .map_err(|_| Error::new(ErrorKind::InvalidOperation, format!("{format:?} is not a time format")))?;
    Ok(text)
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
        if let Some(Raised(message)) = causes.find_map(|cause| cause.downcast_ref()) {
            return Self::Raised(message.clone());
        }
        Self::Broken(match error.kind() {
            ErrorKind::OutOfFuel => format!("it did not finish within {MAX_STEPS} steps"),
            ErrorKind::WriteFailure => format!("it wrote more than {MAX_OUTPUT_MIB} MiB"),
            _ => error.to_string(),
        })
    }
}

struct LimitedOutput(Vec<u8>);

impl io::Write for LimitedOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_OUTPUT_MIB << 20 {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(source: &str) -> Result<String, Failure> {
        let tool = serde_json::json!({"z": "<é'\n🦀>", "a": [1, 2.0, null, true], "e": {}});
        render(source, minijinja::context! { tool })
    }

    #[test]
    fn renders_as_jinja_does() {
        for (source, expected) in [
            ("  {% if true %}\n  a\n  {% endif %}\nb\n", "  a\nb"),
            ("a {%- generation %}\nb\n  {% endgeneration -%} c{{ 'generation' }}", "ab\ncgeneration"),
            ("{{ 'a</think> b '.split('</think>')[-1].strip().startswith('b') }}", "True"),
            ("{% set s = '你好</think>é' %}{{ s[s.find('<'):s.rindex('é')] }} {{ s.rfind('?') }}", "</think> -1"),
            ("{{ 'a.b.c'.rsplit('.', 1) }} {{ 'a.b.c'.rsplit('.')[0] }} {{ 'aé'.count('') }}", "['a.b', 'c'] a 3"),
            (
                "{{ 'a.b.c'.partition('.')[2] }} {{ 'a.b.c'.rpartition('.')[0] }} {{ 'a'.rpartition('.')[2] }}",
                "b.c a.b a",
            ),
            ("{{ 'aab'.removeprefix('a').removesuffix('b').removesuffix('b') }}", "a"),
            ("{% for i in range(5) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
            ("{{ none is iterable }} {{ 'a' is sequence }} {{ missing }}|{{ none }}", "False True |None"),
            ("{{ tool }}", r#"{'z': "<é'\n🦀>", 'a': [1, 2.0, None, True], 'e': {}}"#),
            ("{{ tool.a | string }}", "[1, 2.0, None, True]"),
            ("{{ tool | tojson }}", r#"{"z": "<é'\n🦀>", "a": [1, 2.0, null, true], "e": {}}"#),
            ("{{ tool.z | tojson(ensure_ascii=true) }}", r#""<\u00e9'\n\ud83e\udd80>""#),
            ("{{ {'b': 1, 'a': [2]} | tojson(sort_keys=true, separators=(',', ':')) }}", r#"{"a":[2],"b":1}"#),
            ("{{ {1: [2, []]} | tojson(indent=2) }}", "{\n  \"1\": [\n    2,\n    []\n  ]\n}"),
            (
                "{{ [1e-5, 0.0001, 1e15, 1e16, -1.5e300] | tojson }}",
                "[1e-05, 0.0001, 1000000000000000.0, 1e+16, -1.5e+300]",
            ),
        ] {
            assert_eq!(run(source).unwrap(), expected, "{source}");
        }
    }

    #[test]
    fn the_date_is_formatted() {
        let year = run("{{ strftime_now('%d %b %Y') }}").unwrap()["01 Jan ".len()..].parse::<u32>();
        assert!(year.is_ok_and(|year| year >= 1970));
    }

    #[test]
    fn a_raised_exception_keeps_its_message() {
        let source = "{% macro check() %}{{ raise_exception('Roles must alternate') }}{% endmacro %}{{ check() }}";
        assert_eq!(run(source), Err(Failure::Raised("Roles must alternate".into())));
    }

    #[test]
    fn broken_and_endless_templates_fail() {
        for (source, expected) in [
            ("\n{% if %}", "template:2"),
            ("{{ strftime_now('%Q') }}", "not a time format"),
            ("{{ missing | tojson }}", "has no JSON form"),
            ("{% set ns = namespace() %}{% set ns.me = ns %}{{ ns | tojson }}", "nested too deeply"),
            ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion limit"),
            ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "10000000 steps"),
            ("{% for i in range(99999) %}{{ 'x' * 99999 }}{% endfor %}", "more than 64 MiB"),
            ("{{ 'a'.index('b') }}", "substring not found"),
            ("{{ range(10**12) | length }}", "too many elements"),
            ("{{ ([0] * 10**12) | list | length }}", "more than 512 MiB"),
            ("{% set n = namespace(s='x') %}{% for i in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "512 MiB"),
            ("{{ ('x' * 99999).replace('x', 'y' * 99999) | length }}", "more than 512 MiB"),
            ("{{ 'a\nb' | indent(10**12) }}", "more than 512 MiB"),
        ] {
            let result = run(source);
            assert!(matches!(&result, Err(Failure::Broken(problem)) if problem.contains(expected)), "{result:?}");
        }
    }
}
