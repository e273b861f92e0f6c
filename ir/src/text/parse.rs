//! Parses the text form, and verifies what it read.

use std::str::FromStr;

use super::tokens::{ParseError, Parsed, Parser, lookup};
use super::{PLAIN_OPS, REDUCTIONS};
use crate::{
    Attend, BlockFloat, BlockId, Cache, Call, Class, Collective, Drafter, Entry, EntryPoint, Format, Function, Global,
    GlobalId, Input, Map, Mask, NativeDrafter, Op, Operand, ParallelConfig, Pool, Products, Program, Repeat, Retention,
    Rounding, Rows, Select, Sets, Slice, Source, Split, TokenDim, Type, Value, View, Vision, VisionTower, WeightRef,
};

impl FromStr for Program {
    type Err = ParseError;

    fn from_str(text: &str) -> Parsed<Self> {
        Parser::whole(text, Parser::program)
    }
}

impl FromStr for Function {
    type Err = ParseError;

    fn from_str(text: &str) -> Parsed<Self> {
        Parser::whole(text, Parser::function)
    }
}

impl Parser<'_> {
    fn program(&mut self) -> Parsed<Program> {
        let (mut globals, mut blocks, mut calls) = (Vec::new(), Vec::new(), Vec::new());
        let layout = match self.eat("layout") {
            true => ParallelConfig { tp: self.number()?, dp: self.number()?, ep: self.number()? },
            false => ParallelConfig::SINGLE,
        };
        while self.eat("$") {
            self.label(globals.len())?;
            globals.push(self.global()?);
        }
        while self.peek() == "func" {
            blocks.push(self.function()?);
        }
        while self.eat("call") {
            self.label(calls.len())?;
            self.expect("@")?;
            let block = BlockId(self.number()?);
            let none = matches!(self.peek(), "call" | "output");
            calls.push(Call { block, operands: if none { Vec::new() } else { self.separated(Self::operand)? } });
        }
        self.expect("output")?;
        let output = self.operand()?;
        let layers = if self.eat("layers") { self.separated(Self::operand)? } else { Vec::new() };
        let drafter = if self.eat("drafter") { Some(self.drafter()?) } else { None };
        let vision = if self.eat("tower") { Some(self.vision()?) } else { None };
        let program = Program { globals, blocks, calls, output, layers, layout, drafter, vision };
        program.verify().map_err(|error| self.error(error))?;
        Ok(program)
    }

    fn drafter(&mut self) -> Parsed<Drafter> {
        let kind = if self.eat("dspark") {
            NativeDrafter::Dspark { block: self.number()?, noise: self.token("a token id", |id| id.parse().ok())? }
        } else {
            self.expect("mtp").map(|()| NativeDrafter::Mtp)?
        };
        let entries = NativeDrafter::entries(Some(kind))[1..].iter().map(|&entry| self.entry_point(entry));
        Ok(Drafter { kind, entries: entries.collect::<Parsed<_>>()? })
    }

    fn vision(&mut self) -> Parsed<Vision> {
        let tower = VisionTower {
            patch: self.number()?,
            cell: self.number()?,
            max_cells: self.number()?,
            width: self.number()?,
        };
        Ok(Vision { tower, entry: self.entry_point(Entry::Vision)? })
    }

    fn entry_point(&mut self, entry: Entry) -> Parsed<EntryPoint> {
        ["entry", entry.name()].into_iter().try_for_each(|word| self.expect(word))?;
        let first_call = self.number()?;
        self.expect("output")?;
        Ok(EntryPoint { first_call, output: self.operand()? })
    }

    fn global(&mut self) -> Parsed<Global> {
        let source = if self.eat("weight") {
            Source::Weight(self.weight()?)
        } else if self.eat("sparse") {
            Source::SparseTable(self.weight()?)
        } else if self.eat("stack") {
            Source::Stack(self.bracketed(Self::weight)?)
        } else if self.eat("supplied") {
            Source::Supplied(self.string()?)
        } else if self.eat("input") {
            Source::Input(self.token("an input", |name| Input::ALL.into_iter().find(|input| input.name() == name))?)
        } else if self.eat("integers") {
            Source::Integers(self.bracketed(|parser| parser.token("an integer", |token| token.parse().ok()))?)
        } else if self.eat("constant") {
            Source::Constant(self.bracketed(Self::real)?)
        } else {
            self.expect("cache")?;
            Source::Cache(if self.peek() == "\"" { Some(self.string()?) } else { None })
        };
        let cut = if self.eat("cut") { Some(self.number()?) } else { None };
        self.expect(":")?;
        let ty = Op::Param(0, self.ty()?).infer(&[]).map_err(|error| self.error(error))?;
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

    fn operand(&mut self) -> Parsed<Operand> {
        if self.eat("$") {
            return Ok(Operand::Global(GlobalId(self.number()?)));
        }
        self.token("an operand", |token| {
            let (call, index) = token.split_once('.')?;
            Some(Operand::Result { call: call.parse().ok()?, index: index.parse().ok()? })
        })
    }

    fn function(&mut self) -> Parsed<Function> {
        self.expect("func")?;
        let mut function = Function::new(self.next());
        self.expect("{")?;
        while self.eat("%") {
            self.label(function.insts().len())?;
            self.instruction(&mut function)?;
        }
        self.expect("return")?;
        if self.peek() != "}" {
            function.results = self.values(&function)?;
        }
        function.verify().map_err(|error| self.error(error))?;
        self.expect("}")?;
        Ok(function)
    }

    fn instruction(&mut self, function: &mut Function) -> Parsed<()> {
        let op = self.op()?;
        let is_leaf = matches!(op, Op::Param(..) | Op::Token(_) | Op::Position(_) | Op::Scalar(_));
        let operands = if is_leaf { Vec::new() } else { self.values(function)? };
        let value = function.push(op, &operands).map_err(|error| self.error(error))?;
        if self.eat(":") && self.ty()? != function[value].ty {
            return Err(self.error(format!("{value} is a {}", function[value].ty)));
        }
        Ok(())
    }

    fn op(&mut self) -> Parsed<Op> {
        let name = self.next();
        Ok(match name {
            "param" => {
                let index = self.number()?;
                self.expect(":")?;
                Op::Param(index, self.ty()?)
            }
            "token" => Op::Token(self.dim()?),
            "position" => Op::Position(self.dim()?),
            "scalar" => Op::Scalar(self.real()?),
            "round" => Op::Map(Map::Round(self.token("a format", Format::named)?)),
            "reduce" => Op::Reduce(self.named("a reduction", &REDUCTIONS)?, self.number()?),
            "reshape" => Op::View(View::Reshape(self.bracketed(Self::number)?)),
            "slice" => Op::View(View::Slice { axis: self.number()?, start: self.number()?, len: self.number()? }),
            "broadcast" => Op::View(View::Broadcast { axis: self.number()?, len: self.number()? }),
            "transpose" => Op::View(View::Transpose(self.number()?, self.number()?)),
            "concat" => Op::Concat(self.number()?),
            "top_k" => Op::TopK(self.number()?),
            "sort" => Op::Sort(self.number()?),
            "restrict" => Op::Restrict(self.dim()?),
            "attend" => Op::Attend(Attend {
                scale: self.real()?,
                value_width: self.number()?,
                products: self.products()?,
                split: self.split("split")?,
                joined: self.split("joined")?,
            }),
            "quantize" => Op::Quantize(self.token("a rounding", rounding)?),
            "repeat" => Op::Repeat(self.repeat()?),
            "reduce_scatter" => Op::Collective(Collective::ReduceScatter(self.dim()?)),
            "recall" => Op::Recall(self.dim()?),
            "attend_sets" => Op::AttendSets(Sets {
                scale: self.real()?,
                value_width: self.number()?,
                products: self.products()?,
                mask: if self.eat("block") { Mask::Block } else { Mask::Causal },
            }),
            "select" => {
                Op::Select(Select { k: self.number()?, within: self.pool("within")?, picks: self.pool("picks")? })
            }
            _ => lookup(&PLAIN_OPS, name).ok_or_else(|| self.error(format!("unknown operation `{name}`")))?,
        })
    }

    fn repeat(&mut self) -> Parsed<Repeat> {
        if std::mem::replace(&mut self.is_in_loop, true) {
            return Err(self.error("loops do not nest"));
        }
        let repeat = Repeat { times: self.number()?, body: self.function()?.into() };
        self.is_in_loop = false;
        Ok(repeat)
    }

    fn products(&mut self) -> Parsed<Products> {
        let named = |word: &str| [Products::F16, Products::Int16].into_iter().find(|known| known.to_string() == word);
        if self.eat("in") { self.token("`f16` or `int16`", named) } else { Ok(Products::F32) }
    }

    fn split(&mut self, word: &str) -> Parsed<Option<Split>> {
        Ok(if self.eat(word) { Some(Split { parts: self.number()?, span: self.number()? }) } else { None })
    }

    fn pool(&mut self, word: &str) -> Parsed<Option<Pool>> {
        Ok(if self.eat(word) { Some(Pool { older: self.number()?, size: self.number()? }) } else { None })
    }

    fn values(&mut self, function: &Function) -> Parsed<Vec<Value>> {
        self.separated(|parser| {
            parser.expect("%")?;
            let value = Value(parser.number()?);
            if value.0 < function.insts().len() {
                Ok(value)
            } else {
                Err(parser.error(format!("{value} is undefined")))
            }
        })
    }

    fn ty(&mut self) -> Parsed<Type> {
        let format = self.token("a format", Format::named)?;
        let class = if self.eat("fixed") {
            Class::Fixed
        } else if self.eat("stack") {
            Class::Stack(None)
        } else if self.eat("share") {
            Class::Stack(Some(self.count()?))
        } else if self.eat("cache") {
            Class::Cache(self.cache()?)
        } else if self.eat("groups") {
            Class::Groups(self.dim()?)
        } else {
            Class::Rows(Rows { dim: self.dim()?, choices: if self.eat("*") { Some(self.number()?) } else { None } })
        };
        Ok(Type { class, format, shape: self.bracketed(Self::number)? })
    }

    fn cache(&mut self) -> Parsed<Cache> {
        let keep = if self.eat("every") {
            Retention::Every(self.count()?)
        } else if self.eat("last") {
            Retention::Last(self.count()?)
        } else if self.eat("handover") {
            Retention::Handover(if self.peek() == "(" { Some(self.count()?) } else { None })
        } else {
            Retention::ALL
        };
        Ok(Cache { keep, written: if self.eat("of") { self.dim()? } else { TokenDim::Tokens } })
    }

    fn dim(&mut self) -> Parsed<TokenDim> {
        if self.eat("pooled") {
            return self.own_dim()?.pooled().ok_or_else(|| self.error("these rows cannot be pooled"));
        }
        self.own_dim()
    }

    fn own_dim(&mut self) -> Parsed<TokenDim> {
        let sized: fn(usize) -> TokenDim = match self.next() {
            "tokens" => return Ok(TokenDim::Tokens),
            "outputs" => return Ok(TokenDim::Outputs),
            "long" => TokenDim::Long,
            "short" => TokenDim::Short,
            "reach" => TokenDim::Reach,
            other => return Err(self.error(format!("unknown token dimension `{other}`"))),
        };
        self.count().map(sized)
    }

    fn count(&mut self) -> Parsed<usize> {
        self.expect("(")?;
        let count = self.number()?;
        self.expect(")")?;
        Ok(count)
    }
}

fn rounding(token: &str) -> Option<Rounding> {
    BlockFloat::named(token).map(Rounding::BlockFloat).or((token == "int8").then_some(Rounding::Int8))
}
