//! The layering of the workspace: which crates a crate may depend on, and that its modules import each other one way.
//!
//! `ARCHITECTURE.md` says what each crate may not know. These tests hold the part of that which imports can show.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

/// Each member of the workspace, with the members and the [`CONFINED`] libraries that it may depend on. Members go by
/// their names without `dsc-`. Dependencies that only tests have are free.
const MAY_DEPEND_ON: &[(&str, &str)] = &[
    ("abi", ""),
    // The compiler. Only `models` knows a model, and it knows nothing of fusion or of a device's code.
    ("ir", "abi"),
    ("models", "abi ir"),
    ("passes", "abi ir egg"),
    ("codegen", "abi ir passes cranelift cudarc"),
    // The runtime knows neither the IR nor any part of the compiler.
    ("kernels", "abi"),
    ("checkpoint", "abi"),
    ("runtime", "abi checkpoint kernels cudarc"),
    // These know no model and compute no tensor. `hub` reads a checkpoint's index to learn which files to fetch.
    ("images", ""),
    ("text", "images tokenizers"),
    ("hub", "checkpoint"),
    // The engine knows no HTTP and no command line, and the server does not know how a step is computed.
    ("engine", "abi images runtime text"),
    ("serve", "engine images text axum"),
    // These join the compiler to the runtime.
    ("driver", "abi checkpoint codegen engine hub images ir kernels models passes runtime text clap"),
    ("tools", "abi checkpoint codegen driver engine ir kernels models passes runtime text"),
    // The facade, and its Python binding.
    ("dsc", "abi checkpoint codegen driver engine images kernels models runtime serve text tools clap"),
    ("python", "dsc"),
    // The simulator judges the CUDA back end, so it shares no code with it.
    ("cudasim", ""),
];

/// The libraries that only some members may use. A name also covers its relatives, as `clap` does `clap_complete`.
const CONFINED: [&str; 6] = ["axum", "clap", "cranelift", "cudarc", "egg", "tokenizers"];

/// The sets of a member's top-level modules that may import each other.
const ALLOWED_CYCLES: &[(&str, &str)] = &[
    // The IR is recursive: a loop is an operation whose body is a function, which checks its operations' shapes.
    ("ir", "function op shape"),
    // An architecture holds its family's network, which writes its maths into a builder that reads the architecture.
    ("models", "architecture builder"),
];

/// A package of the workspace, as its manifest describes it.
struct Member {
    name: String,
    dependencies: BTreeSet<String>,
    /// The root file of the package's library.
    root: PathBuf,
}

fn members() -> Vec<Member> {
    let output = Command::new(env!("CARGO"))
        .args(["metadata", "--no-deps", "--offline", "--format-version", "1"])
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let name = |item: &Value| item["name"].as_str().unwrap().trim_start_matches("dsc-").to_owned();
    let member = |package: &Value| Member {
        name: name(package),
        dependencies: (package["dependencies"].as_array().unwrap().iter())
            .filter(|dependency| dependency["kind"] != "dev")
            .filter_map(|dependency| match dependency["path"].is_string() {
                true => Some(name(dependency)),
                false => confined(dependency["name"].as_str().unwrap()).map(str::to_owned),
            })
            .collect(),
        root: Path::new(package["manifest_path"].as_str().unwrap()).with_file_name("src/lib.rs"),
    };
    metadata["packages"].as_array().unwrap().iter().map(member).collect()
}

fn confined(library: &str) -> Option<&'static str> {
    CONFINED.into_iter().find(|&name| library.split(['-', '_']).next() == Some(name))
}

#[test]
fn each_crate_depends_only_on_what_it_may_know() {
    let mut faults = Vec::new();
    for Member { name, dependencies, .. } in members() {
        let (_, allowed) = (MAY_DEPEND_ON.iter().find(|row| row.0 == name))
            .unwrap_or_else(|| panic!("`{name}` needs a row in `MAY_DEPEND_ON`"));
        let forbidden = dependencies.iter().filter(|&used| !allowed.split(' ').any(|it| it == used));
        faults.extend(forbidden.map(|used| format!("`{name}` may not depend on `{used}`")));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn the_modules_of_each_crate_import_each_other_one_way() {
    let mut faults = Vec::new();
    for Member { name, root, .. } in members() {
        let graph = import_graph(&root);
        for cycle in cycles(&graph) {
            let is_within = |allowed: &str| cycle.iter().all(|&module| allowed.split(' ').any(|it| it == module));
            if !ALLOWED_CYCLES.iter().any(|&(member, allowed)| member == name && is_within(allowed)) {
                faults.push(format!("these modules of `{name}` import each other:"));
                for &module in &cycle {
                    let within = Vec::from_iter(graph[module].iter().filter(|&other| cycle.contains(&**other)));
                    faults.push(format!("  {module} imports {within:?}"));
                }
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn a_planted_cycle_is_found_through_groups_and_reexports_but_not_in_comments_or_tests() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("b")).unwrap();
    for (file, text) in [
        ("lib.rs", "mod a;\npub mod b;\nmod c;\nmod d;\npub use a::{First, Second};"),
        ("a.rs", "use crate::{d::{c, Other}, b::Inner};"),
        ("b/mod.rs", "mod inner;"),
        ("b/inner.rs", "fn call() { crate::c::call() }"),
        ("c.rs", "use super::Second;"),
        ("d.rs", "/// See [`crate::a`].\n#[cfg(test)]\nmod tests { use crate::a; }"),
    ] {
        fs::write(folder.path().join(file), text).unwrap();
    }
    assert_eq!(cycles(&import_graph(&folder.path().join("lib.rs"))), [["a", "b", "c"].into()].into());
}

/// Each top-level module of a crate, with the others that it names.
type Graph = BTreeMap<String, BTreeSet<String>>;

/// Reads the imports of the crate whose root file is `root`. An item that the root re-exports counts as its module's,
/// and one that the root defines counts as no module's.
fn import_graph(root: &Path) -> Graph {
    let tokens = read_tokens(root);
    let modules = Vec::from_iter(tokens.windows(3).filter(|it| it[0] == "mod" && it[2] == ";").map(|it| &it[1]));
    let mut homes = BTreeMap::new();
    for statement in tokens.split(|token| token == ";") {
        let path = statement.iter().skip_while(|&token| token != "use").skip(1);
        let mut words = path.filter(|&token| is_word(token) && token != "crate" && token != "self");
        if let Some(module) = words.next().filter(|first| modules.contains(first)) {
            homes.extend(words.map(|item| (item, module)));
        }
    }
    homes.extend(modules.iter().map(|&module| (module, module)));

    let imports = |module: &String| {
        let folder = root.with_file_name(module);
        let mut named = BTreeSet::new();
        for file in sources(&folder).into_iter().chain(sources(&folder.with_extension("rs"))) {
            let is_top = file == folder.with_extension("rs") || file == folder.join("mod.rs");
            let tokens = read_tokens(&file);
            for (at, pair) in tokens.windows(2).enumerate() {
                if pair[1] == "::" && (pair[0] == "crate" || is_top && pair[0] == "super") {
                    named.extend(heads(&tokens[at + 2..]).into_iter().filter_map(|head| homes.get(head).copied()));
                }
            }
        }
        named.into_iter().filter(|&other| other != module).cloned().collect()
    };
    modules.iter().map(|&module| (module.clone(), imports(module))).collect()
}

/// The first segment of the path that `tokens` start with, or of each path if they start with a group in braces.
fn heads(tokens: &[String]) -> Vec<&String> {
    let (mut heads, mut depth) = (Vec::new(), 0);
    for (at, token) in tokens.iter().enumerate() {
        match token.as_str() {
            "{" => depth += 1,
            "}" => depth -= 1,
            _ if at == 0 || depth == 1 && ["{", ","].contains(&&*tokens[at - 1]) => heads.push(token),
            _ => {}
        }
        if depth == 0 {
            break;
        }
    }
    heads
}

/// The Rust files at or below `path`, except for those of tests.
fn sources(path: &Path) -> Vec<PathBuf> {
    if path.file_stem().is_some_and(|stem| stem == "tests") {
        Vec::new()
    } else if path.is_dir() {
        fs::read_dir(path).unwrap().flat_map(|entry| sources(&entry.unwrap().path())).collect()
    } else {
        Vec::from_iter((path.is_file() && path.extension().is_some_and(|it| it == "rs")).then(|| path.to_owned()))
    }
}

/// The words and punctuation of a file, without its comments and the module of tests at its end.
fn read_tokens(file: &Path) -> Vec<String> {
    let text = fs::read_to_string(file).unwrap();
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let mut tokens: Vec<String> = Vec::new();
    for word in code.lines().flat_map(|line| line.split("//").next().unwrap().split_whitespace()) {
        let is_joined = |a: &u8, b: &u8| is_word_byte(*a) && is_word_byte(*b) || [*a, *b] == *b"::";
        tokens.extend(word.as_bytes().chunk_by(is_joined).map(|token| String::from_utf8_lossy(token).into_owned()));
    }
    tokens
}

fn is_word(token: &str) -> bool {
    token.bytes().all(is_word_byte)
}

fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_'
}

/// The strongly connected components of `graph` that have more than one module.
fn cycles(graph: &Graph) -> BTreeSet<BTreeSet<&str>> {
    let reached_from = |start: &str| {
        let (mut reached, mut pending) = (BTreeSet::new(), Vec::from_iter(&graph[start]));
        while let Some(module) = pending.pop() {
            if reached.insert(module.as_str()) {
                pending.extend(&graph[module]);
            }
        }
        reached
    };
    let component = |module: &String| {
        BTreeSet::from_iter(reached_from(module).into_iter().filter(|other| reached_from(other).contains(&**module)))
    };
    graph.keys().map(component).filter(|cycle| !cycle.is_empty()).collect()
}
