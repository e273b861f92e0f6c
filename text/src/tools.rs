//! The forms in which models call tools.

pub(crate) mod tagged;

use deepseek_recipe_core::json::stringify_python_style;
use deepseek_recipe_core::tools::ToolDefinition;
use serde_json::json;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ToolFormat {
    /// DeepSeek-V3.2 and later: elements whose names start with the token `｜DSML｜`.
    Dsml(DsmlNames),
    /// DeepSeek-V3 and R1: a name and fenced JSON between control tokens.
    Sections,
    /// A JSON object between `<tool_call>` tags. It is Qwen's form, and is taught to models that have none.
    Tagged,
}

/// What follows `｜DSML｜` in each kind of element.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DsmlNames {
    pub(crate) calls: &'static str,
    pub(crate) invoke: &'static str,
    pub(crate) parameter: &'static str,
}

/// A line of JSON for each tool.
pub(crate) fn listing(tools: &[ToolDefinition]) -> String {
    let line = |tool: &ToolDefinition| {
        let mut entry = json!({"name": tool.name});
        if let Some(description) = &tool.description {
            entry["description"] = description.as_str().into();
        }
        entry["parameters"] = tool.parameters.clone();
        stringify_python_style(&entry) + "\n"
    };
    tools.iter().map(line).collect()
}
