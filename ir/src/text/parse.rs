//! Parses the text form, and verifies what it read.

use std::str::FromStr;

use super::tokens::{ParseError, Parsed, Parser, lookup};
use super::{CODES, FORMATS, PLAIN_OPS, REDUCTIONS, SCALES};
use crate::{
    Attend, BlockId, Cache, Call, Class, Exchange, Format, Function, Global, GlobalId, Keep, Layout, Map, Named, Op,
    Operand, Pool, Program, Repeat, Rows, Scaled, Select, Sets, Source, Space, Split, Type, Value, View,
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
            true => Layout { tp: self.number()?, dp: self.number()?, ep: self.number()? },
            false => Layout::SINGLE,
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
        let program = Program { globals, blocks, calls, output, layers, layout };
        program.verify().map_err(|error| self.error(error))?;
        Ok(program)
    }

    fn global(&mut self) -> Parsed<Global> {
        let source = if self.eat("weight") {
            Source::Weight(self.weight()?)
        } else if self.eat("stack") {
            Source::Stack(self.bracketed(Self::weight)?)
        } else if self.eat("supplied") {
            Source::Supplied(self.string()?)
        } else if self.eat("integers") {
            Source::Integers(self.bracketed(|parser| parser.token("an integer", |token| token.parse().ok()))?)
        } else if self.eat("constant") {
            Source::Constant(self.bracketed(Self::real)?)
        } else {
            self.expect("cache")?;
            Source::Cache
        };
        let cut = if self.eat("cut") { Some(self.number()?) } else { None };
        self.expect(":")?;
        let ty = Op::Param(0, self.ty()?).infer(&[]).map_err(|error| self.error(error))?;
        Ok(Global { source, ty, cut })
    }

    fn weight(&mut self) -> Parsed<Named> {
        Ok(Named { name: self.string()?, scales: if self.eat("*") { Some(self.string()?) } else { None } })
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
            "token" => Op::Token(self.space()?),
            "position" => Op::Position(self.space()?),
            "scalar" => Op::Scalar(self.real()?),
            "round" => Op::Map(Map::Round(self.named("a format", &FORMATS)?)),
            "reduce" => Op::Reduce(self.named("a reduction", &REDUCTIONS)?, self.number()?),
            "reshape" => Op::View(View::Reshape(self.bracketed(Self::number)?)),
            "slice" => Op::View(View::Slice { axis: self.number()?, start: self.number()?, len: self.number()? }),
            "broadcast" => Op::View(View::Broadcast { axis: self.number()?, len: self.number()? }),
            "transpose" => Op::View(View::Transpose(self.number()?, self.number()?)),
            "concat" => Op::Concat(self.number()?),
            "top_k" => Op::TopK(self.number()?),
            "sort" => Op::Sort(self.number()?),
            "restrict" => Op::Restrict(self.space()?),
            "attend" => Op::Attend(Attend {
                scale: self.real()?,
                value_width: self.number()?,
                split: if self.eat("split") {
                    Some(Split { parts: self.number()?, span: self.number()? })
                } else {
                    None
                },
            }),
            "quantize" => Op::Quantize(self.token("a packed format", scaled)?),
            "repeat" => Op::Repeat(self.repeat()?),
            "return_rows" => Op::Exchange(Exchange::Return(self.space()?)),
            "recall" => Op::Recall(self.space()?),
            "attend_sets" => Op::AttendSets(Sets { scale: self.real()?, value_width: self.number()? }),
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
        let format = self.token("a format", |token| lookup(&FORMATS, token).or(scaled(token).map(Format::Scaled)))?;
        let class = if self.eat("fixed") {
            Class::Fixed
        } else if self.eat("stack") {
            Class::Stack(None)
        } else if self.eat("share") {
            Class::Stack(Some(self.count()?))
        } else if self.eat("cache") {
            Class::Cache(self.cache()?)
        } else if self.eat("groups") {
            Class::Groups(self.space()?)
        } else {
            Class::Rows(Rows { space: self.space()?, choices: if self.eat("*") { Some(self.number()?) } else { None } })
        };
        Ok(Type { class, format, shape: self.bracketed(Self::number)? })
    }

    fn cache(&mut self) -> Parsed<Cache> {
        let keep = if self.eat("every") {
            Keep::Every(self.count()?)
        } else if self.eat("last") {
            Keep::Last(self.count()?)
        } else {
            Keep::ALL
        };
        Ok(Cache { keep, written: if self.eat("of") { self.space()? } else { Space::Tokens } })
    }

    fn space(&mut self) -> Parsed<Space> {
        if self.eat("pooled") {
            return self.own_space()?.pooled().ok_or_else(|| self.error("these rows cannot be pooled"));
        }
        self.own_space()
    }

    fn own_space(&mut self) -> Parsed<Space> {
        let sized: fn(usize) -> Space = match self.next() {
            "tokens" => return Ok(Space::Tokens),
            "wanted" => return Ok(Space::Wanted),
            "long" => Space::Long,
            "short" => Space::Short,
            "reach" => Space::Reach,
            other => return Err(self.error(format!("unknown row space `{other}`"))),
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

fn scaled(token: &str) -> Option<Scaled> {
    let &[code, scale, block] = &token.split('_').collect::<Vec<_>>()[..] else { return None };
    let (rows, columns) = block.split_once('x')?;
    let (code, scale) = (lookup(&CODES, code)?, lookup(&SCALES, scale)?);
    Some(Scaled { code, scale, rows: rows.parse().ok()?, columns: columns.parse().ok()? })
}
