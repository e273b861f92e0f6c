//! The tools of the Responses API. A model sees only functions, so each kind that a client runs is made into one.

use std::collections::HashMap;

use serde_json::json;

use crate::error::Result;
use crate::json::Node;
use crate::request::{Tool, ToolName};

/// The type of the tool that finds further tools, which is also the name under which a model sees it.
pub(super) const TOOL_SEARCH: &str = "tool_search";
/// The namespace of tools that state none. Codex's instructions call its tools by their plain names.
const DEFAULT_NAMESPACE: &str = "functions";
/// The longest namespace. It is copied into the name of each of its tools, so a long one could take any amount of
/// memory.
const MAX_NAMESPACE_BYTES: usize = 128;

/// The tools that a request has defined, by the names that the model knows.
#[derive(Default)]
pub(super) struct ClientTools(HashMap<String, ClientTool>);

/// A tool as the client offered it.
pub(super) struct ClientTool {
    pub(super) namespace: Option<String>,
    pub(super) name: String,
    pub(super) kind: ToolKind,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ToolKind {
    Function,
    /// The tool takes plain text, which the model gives as the argument `input`.
    Custom,
    /// The tool finds further tools.
    Search,
}

impl ClientTools {
    pub(super) fn get(&self, name: &str) -> Option<&ClientTool> {
        self.0.get(name)
    }

    /// Reads a list of tools. Deferred ones are left out if the list also has a search that the model can find them by.
    pub(super) fn read(&mut self, list: &Node) -> Result<Vec<Tool>> {
        let (mut tools, defers) = (Vec::new(), list.items()?.any(|tool| is_client_search(&tool)));
        list.items()?.try_for_each(|tool| self.add(&tool, None, defers, &mut tools))?;
        Ok(tools)
    }

    fn add(&mut self, node: &Node, namespace: Option<&str>, defers: bool, tools: &mut Vec<Tool>) -> Result<()> {
        let (mut tool, kind) = match node.get("type").parse::<&str>()? {
            _ if defers && node.get("defer_loading").parse::<Option<bool>>()? == Some(true) => return Ok(()),
            "function" => (Tool::read(node, "parameters")?, ToolKind::Function),
            "custom" => (custom_tool(node)?, ToolKind::Custom),
            _ if is_client_search(node) => (Tool::read_as(TOOL_SEARCH.into(), node, "parameters")?, ToolKind::Search),
            "namespace" if namespace.is_none() => {
                let (ToolName(name), first) = (node.get("name").parse()?, tools.len());
                if name.len() > MAX_NAMESPACE_BYTES {
                    return Err(node.get("name").bad(format_args!("at most {MAX_NAMESPACE_BYTES} bytes long")));
                }
                node.get("tools").items()?.try_for_each(|tool| self.add(&tool, Some(&name), defers, tools))?;
                // No chat format has groups of tools, so the first of them says what the group is for.
                let about = node.get("description").parse::<Option<&str>>()?.filter(|about| !about.is_empty());
                if let Some((tool, about)) = tools.get_mut(first).zip(about) {
                    tool.describe_further(&format!("About all tools of `{name}`: {about}"));
                }
                return Ok(());
            }
            // Codex offers these to every model, and a model is free never to call them.
            "image_generation" | TOOL_SEARCH | "local_shell" => return Ok(()),
            kind if kind.starts_with("web_search") => return Ok(()),
            _ => return Err(node.get("type").unsupported("offer only tools that the client runs")),
        };
        let qualified = qualified(namespace, &tool.rule.name);
        let name = std::mem::replace(&mut tool.rule.name, qualified.clone());
        self.0.insert(qualified, ClientTool { namespace: namespace.map(String::from), name, kind });
        tools.push(tool);
        Ok(())
    }
}

/// The name by which the model knows the tool that a call or a choice names. A built-in tool has only a type.
pub(super) fn model_name(node: &Node) -> Result<String> {
    let namespace = node.get("namespace").parse::<Option<ToolName>>()?.map(|ToolName(name)| name);
    let is_nameless = node.tag().is_some_and(|kind| !kind.starts_with("function") && !kind.starts_with("custom"));
    let ToolName(name) = node.get(if is_nameless { "type" } else { "name" }).parse()?;
    Ok(qualified(namespace.as_deref(), &name))
}

fn qualified(namespace: Option<&str>, name: &str) -> String {
    let namespace = namespace.filter(|&namespace| namespace != DEFAULT_NAMESPACE);
    namespace.map_or(name.into(), |namespace| format!("{}__{name}", namespace.trim_end_matches('_')))
}

fn is_client_search(tool: &Node) -> bool {
    tool.tag() == Some(TOOL_SEARCH) && tool.value["execution"] == "client"
}

fn custom_tool(node: &Node) -> Result<Tool> {
    let (mut tool, mut input) = (Tool::read(node, "parameters")?, json!({"type": "string"}));
    if let Some(grammar) = node.get("format").get("definition").parse::<Option<&str>>()? {
        input["description"] = format!("It follows this grammar:\n{grammar}").into();
    }
    tool.rule.parameters =
        json!({"type": "object", "properties": {"input": input}, "required": ["input"], "additionalProperties": false});
    Ok(tool)
}
