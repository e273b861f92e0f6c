//! Writes a [`Constraint`] in llguidance's dialect of Lark, with calls in the model's own form.

use serde_json::{Value, json};

use super::Constraint;
use crate::markup::{
    CALL_BEGIN, CALL_END, CALLS_BEGIN, CALLS_END, CLOSE_TAG, DsmlNames, FENCE, Marker, OPEN_LIST, OPEN_TAG, SEPARATOR,
    SectionForm, ToolFormat,
};
use crate::{Tokenizer, ToolRule};

pub(super) fn write(tokenizer: &Tokenizer, constraint: &Constraint) -> Result<String, String> {
    let Constraint { schema, lenient_schema, tools, must_call, single_call } = constraint;
    // Models that reason leave an empty line before the answer.
    let gap = if tokenizer.added_token_id(Marker::EndThink.spelling()).is_some() { r"/\n{1,2}/? " } else { "" };
    let content =
        schema.as_ref().map_or("/(?s:.+)/?".into(), |schema| format!("{gap}{}", json_rule(schema, !lenient_schema)));
    let Some(format) = tokenizer.tool_format().filter(|_| !tools.is_empty()) else {
        return Ok(format!("start: {content}\n"));
    };

    let symbol = |text: &str| tokenizer.added_token_id(text).map_or_else(|| quoted(text), |id| format!("<[{id}]>"));
    let any_tool = |rule: &dyn Fn(&ToolRule) -> String| tools.iter().map(rule).collect::<Vec<_>>().join("\n  | ");
    let more = |rule: &str| if *single_call { String::new() } else { format!("({rule})*") };
    let before = if *must_call || schema.is_some() { r"\n{1,2}" } else { "(?s:.+)" };
    let [calls_begin, begin, separator, end, calls_end] =
        [CALLS_BEGIN, CALL_BEGIN, SEPARATOR, CALL_END, CALLS_END].map(symbol);
    let calls = match format {
        ToolFormat::Sections(SectionForm::Bare) => {
            format!(
                "calls: /{before}/? {calls_begin} call {} {calls_end}\ncall: {begin} tool {end}\ntool: {}",
                more("call"),
                any_tool(&|tool| format!("{} {separator} {}", quoted(&tool.name), arguments(tool))),
            )
        }
        ToolFormat::Sections(SectionForm::Fenced) => {
            format!(
                "calls: /{before}/? {calls_begin} call {} {calls_end}\n\
                 call: {begin} \"function\" {separator} tool \"\\n```\" {end}\n\
                 tool: {}",
                more(r#""\n"? call"#),
                any_tool(&|tool| format!("{} {}", quoted(&format!("{}\n{FENCE}\n", tool.name)), arguments(tool))),
            )
        }
        ToolFormat::Tagged => {
            let [open, close] = [OPEN_TAG, CLOSE_TAG].map(symbol);
            let head = match tokenizer.added_token_id(OPEN_TAG) {
                Some(_) => format!("head: /{before}/? {open}"),
                // The tag is plain text here, so a greedy match of the text before it would run past it.
                None => format!("head[lazy]: /{before}/? {open}"),
            };
            format!(
                "calls: head call {}\n{head}\ncall: \"\\n\" tool \"\\n\" {close}\ntool: {}",
                more(&format!(r#""\n" {open} call"#)),
                any_tool(&call_object),
            )
        }
        ToolFormat::Listed => format!(
            "calls: (/{before}/? {} | tag) \"[\" tool {} \"]\"\ntag[lazy]: /{before}/? {}\ntool: {}",
            symbol(OPEN_LIST),
            more(r#"", " tool"#),
            quoted(OPEN_TAG),
            any_tool(&call_object),
        ),
        ToolFormat::Dsml(names) => {
            tools.iter().filter(|tool| tool.strict).try_for_each(check_independent_parameters)?;
            let dsml = Dsml { token: symbol(Marker::Dsml.spelling()), names };
            format!(
                "calls: /({before})?</ {} call {} \"</\" {}\ncall: \"<\" tool \"</\" {}\ntool: {}",
                dsml.tag(names.calls, ">\n"),
                more("call"),
                dsml.tag(names.calls, ">"),
                dsml.tag(names.invoke, ">\n"),
                any_tool(&|tool| dsml.invocation(tool)),
            )
        }
    };
    let start = if *must_call { "calls".into() } else { format!("calls | {content}") };
    Ok(format!("start: {start}\n{calls}\n"))
}

/// The writer of the rules for DSML, the XML-like markup in which DeepSeek-V3.2 and later call tools.
struct Dsml {
    token: String,
    names: DsmlNames,
}

impl Dsml {
    /// The rule for a DSML tag, from after its `<` or `</`.
    fn tag(&self, name: &str, rest: &str) -> String {
        format!("{} {}", self.token, quoted(&format!("{name}{rest}")))
    }

    /// The rule for a call of `tool`, whose parameters come in the order of the schema.
    fn invocation(&self, tool: &ToolRule) -> String {
        const ANY_TEXT: &str = r"/(?s:.*)<\//";
        let end = self.tag(self.names.parameter, ">\n");
        let head = self.tag(self.names.invoke, &format!(" name=\"{}\">\n", tool.name));
        let Some(properties) = tool.parameters["properties"].as_object() else {
            let start = self.tag(self.names.parameter, " name=\"");
            let any_json = json_rule(&json!({}), true);
            let value = format!(r#"("\" string=\"true\">" {ANY_TEXT} | "\" string=\"false\">" {any_json} "</")"#);
            return format!(r#"{head} ("<" {start} /[A-Za-z0-9_.-]+/ {value} {end})*"#);
        };
        let parameter = |(key, schema): (&String, &Value)| {
            let is_text = schema["type"] == "string";
            let is_free = || schema.as_object().into_iter().flatten().all(|(key, _)| FREE_TEXT_KEYS.contains(&&**key));
            let choices = schema["enum"].as_array().filter(|choices| choices.iter().all(Value::is_string));
            let (is_bare, value) = match choices {
                Some(choices) if !choices.is_empty() => {
                    let choice = |text: &Value| quoted(&format!("{}</", text.as_str().unwrap_or_default()));
                    (true, format!("({})", choices.iter().map(choice).collect::<Vec<_>>().join(" | ")))
                }
                _ if is_text && (is_free() || !tool.strict) => (true, ANY_TEXT.into()),
                // A string can be given as JSON too, where its pattern and length can be held.
                _ => (false, format!("{} \"</\"", json_rule(&with_definitions(schema, &tool.parameters), tool.strict))),
            };
            let start = self.tag(self.names.parameter, &format!(" name=\"{key}\" string=\"{is_bare}\">"));
            let is_required = tool.parameters["required"].as_array().is_some_and(|keys| keys.contains(&json!(key)));
            format!(" (\"<\" {start} {value} {end}){}", if is_required { "" } else { "?" })
        };
        head + &properties.iter().map(parameter).collect::<String>()
    }
}

/// Refuses a schema that constrains a tool's parameters together. DSML calls give each parameter alone, so that cannot
/// be enforced.
fn check_independent_parameters(tool: &ToolRule) -> Result<(), String> {
    const JOINT_KEYS: [&str; 9] =
        ["$ref", "allOf", "anyOf", "oneOf", "not", "if", "dependentRequired", "minProperties", "maxProperties"];
    let is_recursive = tool.parameters.to_string().contains(r##""$ref":"#""##);
    match JOINT_KEYS.into_iter().find(|key| tool.parameters.get(key).is_some()).or(is_recursive.then_some("$ref")) {
        Some(key) => {
            Err(format!("`{key}` for the whole of the parameters of `{}` cannot be enforced for this model", tool.name))
        }
        None => Ok(()),
    }
}

/// The keywords that rule out no string.
const FREE_TEXT_KEYS: [&str; 5] = ["type", "description", "title", "default", "examples"];

/// Copies the definitions of the schema `root` into its `part`, so that the part can stand alone.
fn with_definitions(part: &Value, root: &Value) -> Value {
    let mut part = part.clone();
    if let Some(fields) = part.as_object_mut() {
        fields
            .extend(["$defs", "definitions"].into_iter().filter_map(|key| Some((key.into(), root.get(key)?.clone()))));
    }
    part
}

fn call_object(tool: &ToolRule) -> String {
    let start = format!("{{\"name\": {}, \"arguments\": ", quoted(&tool.name));
    format!("{} {} \"}}\"", quoted(&start), arguments(tool))
}

fn arguments(tool: &ToolRule) -> String {
    let mut schema = tool.parameters.as_object().cloned().unwrap_or_default();
    schema.entry("type").or_insert("object".into());
    json_rule(&schema.into(), tool.strict)
}

/// The rule for JSON that follows `schema`. It allows only one line, as a model that may write any white space can get
/// lost in it.
fn json_rule(schema: &Value, strict: bool) -> String {
    let mut schema = schema.as_object().cloned().unwrap_or_default();
    let options = json!({
        "whitespace_flexible": false,
        "item_separator": ", ?",
        "key_separator": ": ?",
        "lenient": !strict,
        "coerce_one_of": !strict,
    });
    schema.insert("x-guidance".into(), options);
    format!("%json {}", Value::from(schema))
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}
