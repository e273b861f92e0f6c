//! Renders a template in a worker process, since a checkpoint is not trusted.

use minijinja::Value;

use crate::confine::{self, Job};
use crate::jinja::{Failure, Rendering};

/// Renders in a worker process. Compiling is confined too, since it works out constant expressions.
pub(super) fn render(source: &str, variables: Value) -> Result<String, Failure> {
    let variables = serde_json::to_value(variables).map_err(|error| Failure::Broken(error.to_string()))?;
    let job = Job::Render(Rendering::new(source, variables));
    confine::with_worker(|worker| worker.run(&job)).map_err(|stopped| Failure::Broken(stopped.to_string()))?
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
