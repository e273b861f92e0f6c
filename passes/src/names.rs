//! Names each kernel for what it does, and each of its parameters for what that holds.
//!
//! A name has the kernel's block and its most telling steps, as in `attention_norm_q_proj`. It has no size, so it stays
//! when a width changes. Kernels that compute the same have one name in all plans, whatever their rows and schedules.

use std::collections::{BTreeMap, BTreeSet};

use dsc_ir::{Class, Format, Global, Inst, Map, Op, Program, Source, TokenDim, Value};

use crate::{Kernel, Location, Planned};

/// The most weights that a name lists for one matmul. Calls of one kernel may multiply with different ones.
const MOST_ROLES: usize = 3;

/// The most characters that are taken from a tensor's name.
const ROLE_LEN: usize = 24;

/// A key that is equal for kernels that compute the same, whatever their token dimensions and schedules.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Identity {
    block: String,
    insts: Vec<(Op, Vec<usize>)>,
    results: Vec<usize>,
}

/// A set of words such as `q_proj` for each parameter of a kernel. Calls may pass different tensors, so there can be
/// several.
type Roles = Vec<BTreeSet<String>>;

/// The names of the kernels of a planned program.
pub struct Names(BTreeMap<Identity, (String, Vec<String>)>);

impl Names {
    pub fn of(planned: &Planned) -> Self {
        Self(planned.kernels.iter().map(|it| (Identity::of(it), (it.name.clone(), it.params.clone()))).collect())
    }

    /// The name of a kernel that computes what `kernel` does.
    pub fn get(&self, kernel: &Kernel) -> Option<&str> {
        self.0.get(&Identity::of(kernel)).map(|(name, _)| &**name)
    }

    /// Gives these names to the matching kernels of another program, such as an excerpt. Any other kernel whose name is
    /// taken gets a suffix.
    pub fn impose(&self, planned: &mut Planned) {
        for kernel in &mut planned.kernels {
            match self.0.get(&Identity::of(kernel)) {
                Some((name, params)) => (kernel.name, kernel.params) = (name.clone(), params.clone()),
                None if self.0.values().any(|(name, _)| *name == kernel.name) => kernel.name += "_alone",
                None => {}
            }
        }
    }
}

/// The name that `kernel` would get if it were called with these `globals`, and no other had that name.
pub fn describe<'a>(kernel: &Kernel, globals: impl Iterator<Item = Option<&'a Global>>) -> String {
    stem(kernel, &globals.map(|global| global.and_then(role).into_iter().collect()).collect())
}

/// Names every kernel of `planned`, and its parameters.
pub(crate) fn assign(program: &Program, planned: &mut Planned) {
    let identities = Vec::from_iter(planned.kernels.iter().map(Identity::of));
    let mut roles = BTreeMap::<&Identity, Roles>::new();
    for invocation in planned.plans.iter().flat_map(|plan| &plan.launches).flatten() {
        let all =
            roles.entry(&identities[invocation.kernel.0]).or_insert(vec![BTreeSet::new(); invocation.inputs.len()]);
        for (roles, location) in all.iter_mut().zip(&invocation.inputs) {
            if let Location::Global(id) = location {
                roles.extend(role(&program.globals[id.0]));
            }
        }
    }
    let mut names = BTreeMap::<&Identity, String>::new();
    for (kernel, identity) in planned.kernels.iter_mut().zip(&identities) {
        let roles = &roles[identity];
        if !names.contains_key(identity) {
            let stem = stem(kernel, roles);
            let mut candidates = std::iter::once(stem.clone()).chain((2..).map(|number| format!("{stem}_{number}")));
            let free = candidates.find(|name| names.values().all(|taken| taken != name));
            names.insert(identity, free.expect("there is no end of numbers"));
        }
        kernel.name = names[identity].clone();
    }
    let contents = contents(program, planned, &identities);
    for (kernel, identity) in planned.kernels.iter_mut().zip(&identities) {
        kernel.params = param_names(kernel, &contents[identity]);
    }
}

/// The names of what each kernel's calls pass for its parameters, and then for its results. A buffer within a block is
/// named after the kernel that writes it.
fn contents<'i>(program: &Program, planned: &Planned, identities: &'i [Identity]) -> BTreeMap<&'i Identity, Roles> {
    let mut contents = BTreeMap::<_, Roles>::new();
    for plan in &planned.plans {
        let mut words = plan.words.clone();
        for call in plan.launches.iter().flatten() {
            let Kernel { name, block, .. } = &planned.kernels[call.kernel.0];
            let steps = name[block.len() + 1..].trim_end_matches(|last: char| last.is_ascii_digit() || last == '_');
            for output in &call.outputs {
                if let Location::Buffer(buffer) = output {
                    words.entry(buffer.0).or_insert_with(|| format!("after_{steps}"));
                }
            }
            let places = Vec::from_iter(call.inputs.iter().chain(&call.outputs));
            let all = contents.entry(&identities[call.kernel.0]).or_insert(vec![BTreeSet::new(); places.len()]);
            for (known, place) in all.iter_mut().zip(places) {
                known.extend(match place {
                    Location::Global(id) => role(&program.globals[id.0]),
                    Location::Buffer(buffer) => words.get(&buffer.0).cloned(),
                });
            }
        }
    }
    contents
}

impl Identity {
    fn of(Kernel { body, block, .. }: &Kernel) -> Self {
        let (mut insts, mut numbers) = (Vec::new(), Vec::<usize>::new());
        for (_, Inst { op, operands, .. }) in body.insts() {
            let operands = Vec::from_iter(operands.iter().map(|operand| numbers[operand.0]));
            numbers.push(if let Op::Restrict(_) = op { operands[0] } else { insts.len() });
            if !matches!(op, Op::Restrict(_)) {
                insts.push((op.with_dims(|_| TokenDim::Tokens), operands));
            }
        }
        Self { block: block.clone(), insts, results: body.results.iter().map(|result| numbers[result.0]).collect() }
    }
}

/// The name of a kernel, without the number that tells it from others of that name.
fn stem(Kernel { body, block, .. }: &Kernel, roles: &Roles) -> String {
    let has = |function| body.insts().any(|(_, inst)| inst.op == Op::Map(function));
    let weights = |mut value: Value, unnamed: &str| loop {
        match (&body[value].op, body[value].operands.first()) {
            (&Op::Param(index, _), _) if !roles[index].is_empty() => {
                break Vec::from_iter(roles[index].iter().take(MOST_ROLES).cloned());
            }
            (_, Some(&operand)) => value = operand,
            _ => break vec![unnamed.to_owned()],
        }
    };
    let mut words = vec![block.clone()];
    for (_, Inst { op, operands, .. }) in body.insts() {
        let (word, more) = match op {
            Op::Matmul => (None, weights(operands[1], "matmul")),
            Op::RoutedMatmul => (Some("routed"), weights(operands[1], "matmul")),
            Op::GroupedMatmul => (Some("grouped"), weights(operands[1], "matmul")),
            Op::Reduce(..) if has(Map::Sqrt) => (Some("norm"), Vec::new()),
            Op::Reduce(..) if has(Map::Exp) && has(Map::Div) => (Some("softmax"), Vec::new()),
            Op::Attend(attend) if attend.split.is_some() => (Some("attend_parts"), Vec::new()),
            Op::Attend(_) | Op::AttendSets(_) => (Some("attend"), Vec::new()),
            Op::Reduce(..) | Op::Select(_) | Op::TopK(_) | Op::Sort(_) | Op::Gather | Op::Write | Op::Repeat(_) => {
                (None, vec![mnemonic(op)])
            }
            _ => continue,
        };
        for word in word.map(str::to_owned).into_iter().chain(more) {
            if !words.contains(&word) {
                words.push(word);
            }
        }
    }
    if words.len() == 1 {
        words.push(mnemonic(&body[body.results[0]].op));
    }
    words.join("_")
}

fn param_names(Kernel { body, .. }: &Kernel, contents: &Roles) -> Vec<String> {
    let name = |(nth, (value, words)): (usize, (&Value, &BTreeSet<String>))| match body[*value].ty.class {
        _ if words.len() == 1 => String::from_iter(words.iter().cloned()),
        Class::Rows(_) if (2..=MOST_ROLES).contains(&words.len()) => Vec::from_iter(words.iter().cloned()).join("_or_"),
        Class::Rows(_) if body[*value].ty.format.is_integer() => "indices".to_owned(),
        Class::Rows(_) => if nth < body.params().len() { "input" } else { "result" }.to_owned(),
        Class::Fixed | Class::Stack(_) => "weight".to_owned(),
        Class::Cache(_) => "cache".to_owned(),
        Class::Groups(_) => "groups".to_owned(),
    };
    body.params().iter().chain(&body.results).zip(contents).enumerate().map(name).collect()
}

/// The last part of a global's name that says what it is for, such as `q_proj`, made into a valid identifier.
pub fn role(global: &Global) -> Option<String> {
    let name = match &global.source {
        Source::Weight(_) | Source::SparseTable(_) | Source::Stack(_) => &global.weights().0.first()?.name,
        Source::Supplied(name) | Source::Activation(name) | Source::Cache(Some(name)) => name,
        Source::Constant(_) | Source::Integers(_) => "constant",
        Source::Input(input) => input.name(),
        Source::Cache(None) => return None,
    };
    // The name of a quantised weight ends with its encoding, and before that with its first row if it is a slice.
    let name = name.split('[').next()?;
    let is_telling = |&part: &&str| part != "weight" && Format::named(part).is_none();
    let part =
        name.rsplit('.').filter(is_telling).find(|part| part.starts_with(|it: char| it.is_ascii_alphabetic()))?;
    let words = part.split(|letter: char| !letter.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut role = Vec::from_iter(words).join("_").to_ascii_lowercase();
    role.truncate(ROLE_LEN);
    Some(role.trim_end_matches('_').to_owned())
}

pub(crate) fn mnemonic(op: &Op) -> String {
    op.to_string().split(' ').next().unwrap_or_default().to_owned()
}
