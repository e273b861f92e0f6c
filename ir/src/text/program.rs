//! Parses a program, and verifies what it read.

use std::collections::BTreeMap;
use std::str::FromStr;

use super::limits;
use super::tokens::{At, Labels, ParseError, Parsed, Parser};
use crate::verify::Culprit;
use crate::{
    BlockId, Call, Class, Drafter, Entry, EntryPoint, Function, Global, GlobalId, Input, NativeDrafter, Op, Operand,
    ParallelConfig, Program, Slice, Source, Type, Vision, VisionTower, WeightRef,
};

impl FromStr for Program {
    type Err = ParseError;

    fn from_str(text: &str) -> Parsed<Self> {
        Parser::whole(text, |parser| parser.program(&BTreeMap::new()))
    }
}

impl Program {
    /// Parses a user's file, with `sizes` overriding the sizes that it declares. Also returns the names of all those.
    pub fn from_source(text: &str, sizes: &BTreeMap<&str, usize>) -> Result<(Self, Vec<String>), ParseError> {
        Parser::whole(text, |parser| {
            parser.is_source = true;
            Ok((parser.program(sizes)?, parser.sizes.keys().map(ToString::to_string).collect()))
        })
    }
}

/// The names that a program has defined so far.
#[derive(Default)]
struct Scope<'a> {
    globals: Labels<'a>,
    calls: Labels<'a>,
}

impl<'a> Parser<'a> {
    fn program(&mut self, overrides: &BTreeMap<&str, usize>) -> Parsed<Program> {
        let (mut scope, mut starts, mut program) = (Scope::default(), BTreeMap::new(), Program::default());
        while self.eat("size") {
            if self.peek().starts_with(|first: char| first.is_ascii_digit()) {
                return Err(self.expected("a name that starts with a letter"));
            }
            let (name, own) = (self.label(&self.sizes.clone())?, self.number()?);
            self.sizes.insert(name, overrides.get(name).copied().unwrap_or(own));
            self.within_limits(self.at(), || limits::check_sizes(self.sizes.len()))?;
        }
        starts.insert(Culprit::Layout, self.at());
        if self.eat("layout") {
            program.layout = ParallelConfig { tp: self.number()?, dp: self.number()?, ep: self.number()? };
        }
        while self.peek() == "$" {
            starts.insert(Culprit::Global(program.globals.len()), self.at());
            self.next();
            scope.globals.insert(self.label(&scope.globals)?, program.globals.len());
            program.globals.push(self.global()?);
        }
        let (first, mut definitions) = (self.at(), Vec::new());
        while self.peek() == "func" || program.blocks.is_empty() {
            let function;
            (function, definitions) = self.function()?;
            let own = Vec::from_iter(function.results.iter().map(|result| definitions[result.0].0));
            let (at, names) = (self.at(), if self.eat("gives") { self.separated(Self::name)? } else { own });
            if names.len() != function.results.len() {
                return Err(self.error(at, format!("expected a name for each of {} results", function.results.len())));
            }
            if names.iter().all(|name| name.starts_with(char::is_alphabetic)) {
                program.name_results(&function.name, &names);
            }
            program.blocks.push(function);
        }
        if self.peek().is_empty() && program.globals.is_empty() && program.blocks.len() == 1 {
            let params = Vec::from_iter(program.blocks[0].params().iter().map(|param| definitions[param.0]));
            starts.extend(params.iter().enumerate().map(|(index, &(_, at))| (Culprit::Global(index), at)));
            bind_params(&mut program, &Vec::from_iter(params.iter().map(|&(name, _)| name)));
        } else {
            self.calls(&mut program, &mut scope, &mut starts)?;
            self.entry_points(&mut program, &scope, &mut starts)?;
        }
        let at = |culprit: &Culprit| starts.get(culprit).copied().unwrap_or(first);
        program.verify().map_err(|error| self.error(at(&error.culprit), error.problem))?;
        for index in 0..program.globals.len() {
            self.within_limits(at(&Culprit::Global(index)), || limits::check_written(&program, GlobalId(index)))?;
        }
        Ok(program)
    }

    fn calls(
        &mut self,
        program: &mut Program,
        scope: &mut Scope<'a>,
        starts: &mut BTreeMap<Culprit, At>,
    ) -> Parsed<()> {
        let mut operations = 0;
        while self.peek() == "call" || program.calls.is_empty() {
            let at = self.at();
            self.expect("call")?;
            let (name, block) = (self.label(&scope.calls)?, self.callee(&program.blocks)?);
            let operands = match program.blocks[block.0].params() {
                [] => Vec::new(),
                _ => self.separated(|parser| parser.operand(scope))?,
            };
            operations += program.blocks[block.0].insts().len().max(1);
            self.within_limits(at, || limits::check_count("a step", operations, limits::STEP_OPERATIONS))?;
            starts.insert(Culprit::Call(program.calls.len()), at);
            scope.calls.insert(name, program.calls.len());
            program.calls.push(Call { block, operands });
        }
        Ok(())
    }

    /// Reads the function that a call names, by its number or by a name that no other function has.
    fn callee(&mut self, blocks: &[Function]) -> Parsed<BlockId> {
        self.expect("@")?;
        let (at, name) = (self.at(), self.name()?);
        let named = (0..blocks.len()).filter(|&index| blocks[index].name == name);
        match (name.parse(), &Vec::from_iter(named)[..]) {
            (Ok(index), _) if index < blocks.len() => Ok(BlockId(index)),
            (_, &[index]) => Ok(BlockId(index)),
            (_, []) => Err(self.unknown(at, "function", name, blocks.iter().map(|block| &*block.name))),
            (_, all) => {
                Err(self.error(at, format!("several functions are called `{name}`; write one of the numbers {all:?}")))
            }
        }
    }

    fn entry_points(&mut self, program: &mut Program, scope: &Scope, starts: &mut BTreeMap<Culprit, At>) -> Parsed<()> {
        if self.peek().is_empty() {
            return Ok(());
        }
        starts.insert(Culprit::Entry(Entry::Main), self.at());
        self.token("`call`, `output` or the end", |word| (word == "output").then_some(()))?;
        program.output = Some(self.operand(scope)?);
        starts.insert(Culprit::Layers, self.at());
        if self.eat("layers") {
            program.layers = self.separated(|parser| parser.operand(scope))?;
        }
        let mut entry_point = |parser: &mut Self, entry: Entry| {
            starts.insert(Culprit::Entry(entry), parser.at());
            ["entry", entry.name()].into_iter().try_for_each(|word| parser.expect(word))?;
            let first_call = parser.defined("call", &scope.calls)?;
            parser.expect("output")?;
            Ok(EntryPoint { first_call, output: parser.operand(scope)? })
        };
        let at = self.at();
        if self.eat("drafter") {
            let kind = if self.eat("dspark") {
                NativeDrafter::Dspark { block: self.number()?, noise: self.token("a token id", |id| id.parse().ok())? }
            } else {
                self.expect("mtp").map(|()| NativeDrafter::Mtp)?
            };
            let entries = NativeDrafter::entries(Some(kind))[1..].iter().map(|&entry| entry_point(self, entry));
            program.drafter = Some(Drafter { kind, entries: entries.collect::<Parsed<_>>()? });
        }
        if self.eat("tower") {
            let (at, [patch, cell, max_cells, width]) = (self.at(), [(); 4].map(|()| self.number()));
            let tower = VisionTower { patch: patch?, cell: cell?, max_cells: max_cells?, width: width? };
            self.within_limits(at, || limits::check_tower(tower))?;
            program.vision = Some(Vision { tower, entry: entry_point(self, Entry::Vision)? });
        }
        starts.insert(Culprit::Drafter, at);
        Ok(())
    }

    fn global(&mut self) -> Parsed<Global> {
        let at = self.at();
        let source = match self.next() {
            "weight" => Source::Weight(self.weight()?),
            "sparse" => Source::SparseTable(self.weight()?),
            "stack" => Source::Stack(self.bracketed(Self::weight)?),
            "supplied" => Source::Supplied(self.string()?),
            "input" if self.peek() == "\"" => Source::Activation(self.string()?),
            "input" => Source::Input(
                self.token("a name in quotes", |name| Input::ALL.into_iter().find(|it| it.name() == name))?,
            ),
            "integers" => {
                Source::Integers(self.bracketed(|parser| parser.token("an integer", |token| token.parse().ok()))?)
            }
            "constant" => Source::Constant(self.bracketed(Self::real)?),
            "cache" => Source::Cache(if self.peek() == "\"" { Some(self.string()?) } else { None }),
            other => {
                let kinds = ["weight", "sparse", "stack", "supplied", "input", "integers", "constant", "cache"];
                return Err(self.unknown(at, "kind of global", other, kinds.into_iter()));
            }
        };
        let cut = if self.eat("cut") { Some(self.number()?) } else { None };
        self.expect(":")?;
        let at = self.at();
        let ty = Op::Param(0, self.ty()?).infer(&[]).map_err(|error| self.error(at, error))?;
        self.within_limits(at, || limits::check_type(&ty))?;
        Ok(Global { source, ty, cut })
    }

    fn weight(&mut self) -> Parsed<WeightRef> {
        let (name, scales) = (self.string()?, if self.eat("*") { Some(self.string()?) } else { None });
        Ok(WeightRef { name, scales, slice: if self.eat("from") { Some(self.slice()?) } else { None } })
    }

    fn slice(&mut self) -> Parsed<Slice> {
        let first_row = self.number()?;
        self.expect("of")?;
        Ok(Slice { first_row, tensor_shape: self.bracketed(Self::number)? })
    }

    fn operand(&mut self, scope: &Scope) -> Parsed<Operand> {
        if self.eat("$") {
            return Ok(Operand::Global(GlobalId(self.defined("global", &scope.globals)?)));
        }
        let (at, split) =
            (self.at(), |token: &'a str| token.split_once('.').and_then(|(call, nth)| Some((call, nth.parse().ok()?))));
        let (name, index) = self.token("`$GLOBAL` or `CALL.RESULT`", split)?;
        let call =
            scope.calls.get(name).ok_or_else(|| self.unknown(at, "earlier call", name, scope.calls.keys().copied()))?;
        Ok(Operand::Result { call: *call, index })
    }
}

/// Makes a bare block of a program's only function. Each parameter gets the global that its type suggests, under its
/// own name.
fn bind_params(program: &mut Program, names: &[&str]) {
    let function = &program.blocks[0];
    let global = |(ty, &name): (&Type, &&str)| {
        let has_scales = ty.format.has_scale_plane();
        let weight =
            |name: String| WeightRef { scales: has_scales.then(|| format!("{name}.scales")), name, slice: None };
        let source = match ty.class {
            Class::Fixed => Source::Weight(weight(name.to_owned())),
            Class::Stack(_) => Source::Stack(
                (0..ty.shape[0].min(limits::MATRICES)).map(|nth| weight(format!("{name}.{nth}"))).collect(),
            ),
            Class::Cache(_) => Source::Cache(Some(name.to_owned())),
            Class::Rows(_) | Class::Groups(_) => Source::Activation(name.to_owned()),
        };
        Global { ty: ty.clone(), source, cut: None }
    };
    program.globals = function.types(function.params()).into_iter().zip(names).map(global).collect();
    let operands = (0..names.len()).map(|index| Operand::Global(GlobalId(index))).collect();
    program.calls = vec![Call { block: BlockId(0), operands }];
}
