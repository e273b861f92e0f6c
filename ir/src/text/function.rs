//! Parses functions and types.

use std::str::FromStr;

use super::tokens::{At, Labels, ParseError, Parsed, Parser, lookup};
use super::{PLAIN_OPS, REDUCTIONS, limits};
use crate::verify::Culprit;
use crate::{
    Attend, BlockFloat, Cache, Class, Collective, Format, Function, KvSplit, Map, Mask, Op, Pool, Products, Repeat,
    Retention, Rounding, Rows, Select, Sets, TokenDim, Type, Value, View,
};

/// The operations that have attributes.
const OTHER_OPS: &str = "param token position scalar round reduce reshape slice broadcast transpose concat top_k restrict \
                         attend quantize repeat reduce_scatter recall attend_sets select";

impl FromStr for Function {
    type Err = ParseError;

    fn from_str(text: &str) -> Parsed<Self> {
        Parser::whole(text, |parser| Ok(parser.function()?.0))
    }
}

/// The name of each value of a function, and where in the text it is defined.
pub(super) type Definitions<'a> = Vec<(&'a str, At)>;

impl<'a> Parser<'a> {
    pub(super) fn function(&mut self) -> Parsed<(Function, Definitions<'a>)> {
        let start = self.at();
        self.expect("func")?;
        let (mut function, mut values, mut definitions) = (Function::new(self.name()?), Labels::new(), Vec::new());
        self.expect("{")?;
        while self.eat("%") {
            let (at, name) = (self.at(), self.label(&values)?);
            values.insert(name, self.instruction(&mut function, &values)?.0);
            definitions.push((name, at));
        }
        self.token("`%` or `return`", |word| (word == "return").then_some(()))?;
        if self.peek() != "}" || self.is_source {
            function.results = self.values(&values)?;
        }
        function.verify().map_err(|error| match error.culprit {
            Culprit::Value(_, value) => self.error(definitions[value.0].1, error.problem),
            _ => self.error(start, error.problem),
        })?;
        self.expect("}")?;
        Ok((function, definitions))
    }

    /// Runs the `check` of a limit, if the text is a user's file.
    pub(super) fn within_limits(&self, at: At, check: impl FnOnce() -> Result<(), String>) -> Parsed<()> {
        if self.is_source { check().map_err(|problem| self.error(at, problem)) } else { Ok(()) }
    }

    fn instruction(&mut self, function: &mut Function, values: &Labels) -> Parsed<Value> {
        let (at, op) = (self.at(), self.op(function.params().len())?);
        let is_leaf = matches!(op, Op::Param(..) | Op::Token(_) | Op::Position(_) | Op::Scalar(_));
        let operands = if is_leaf { Vec::new() } else { self.values(values)? };
        let value = function.push(op, &operands).map_err(|error| self.error(at, error))?;
        self.operations += 1;
        self.within_limits(at, || {
            limits::check_count("a function", function.insts().len(), limits::FUNCTION_OPERATIONS)?;
            limits::check_count("a file", self.operations, limits::FILE_OPERATIONS)?;
            limits::check_inst(&function[value])
        })?;
        if self.eat(":") {
            let (at, stated, found) = (self.at(), self.ty()?, &function[value].ty);
            if stated != *found {
                return Err(self.error(at, format!("the result is {found}, not {stated}")));
            }
        }
        Ok(value)
    }

    /// Reads an operation with its attributes, in a function that has `params` parameters so far.
    fn op(&mut self, params: usize) -> Parsed<Op> {
        let (at, name) = (self.at(), self.next());
        Ok(match name {
            "param" => {
                let index = if self.peek() == ":" { params } else { self.token("`:`", |word| word.parse().ok())? };
                self.expect(":")?;
                Op::Param(index, self.ty()?)
            }
            "token" => Op::Token(self.dim()?),
            "position" => Op::Position(self.dim()?),
            "scalar" => Op::Scalar(self.real()?),
            "round" => Op::Map(Map::Round(self.token("a format, such as f32, bf16 or q4", Format::named)?)),
            "reduce" => Op::Reduce(self.named("`sum`, `max` or `min`", &REDUCTIONS)?, self.number()?),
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
            "quantize" => Op::Quantize(self.token("`int8` or a block float", rounding)?),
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
            _ => lookup(&PLAIN_OPS, name).ok_or_else(|| {
                self.unknown(at, "operation", name, PLAIN_OPS.iter().map(|op| op.0).chain(OTHER_OPS.split(' ')))
            })?,
        })
    }

    fn repeat(&mut self) -> Parsed<Repeat> {
        if std::mem::replace(&mut self.is_in_loop, true) {
            return Err(self.error(self.at(), "loops do not nest"));
        }
        let repeat = Repeat { times: self.number()?, body: self.function()?.0.into() };
        self.is_in_loop = false;
        Ok(repeat)
    }

    fn products(&mut self) -> Parsed<Products> {
        let named = |word: &str| [Products::F16, Products::Int16].into_iter().find(|known| known.to_string() == word);
        if self.eat("in") { self.token("`f16` or `int16`", named) } else { Ok(Products::F32) }
    }

    fn split(&mut self, word: &str) -> Parsed<Option<KvSplit>> {
        Ok(if self.eat(word) { Some(KvSplit { parts: self.number()?, span: self.number()? }) } else { None })
    }

    fn pool(&mut self, word: &str) -> Parsed<Option<Pool>> {
        Ok(if self.eat(word) { Some(Pool { older: self.number()?, size: self.number()? }) } else { None })
    }

    fn values(&mut self, known: &Labels) -> Parsed<Vec<Value>> {
        self.separated(|parser| parser.expect("%").and_then(|()| parser.defined("earlier value", known)).map(Value))
    }

    pub(super) fn ty(&mut self) -> Parsed<Type> {
        let format = self.token("a format, such as f32, bf16 or q4", Format::named)?;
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
        let at = self.at();
        if self.eat("pooled") {
            return self.own_dim()?.pooled().ok_or_else(|| self.error(at, "these rows cannot be pooled"));
        }
        self.own_dim()
    }

    fn own_dim(&mut self) -> Parsed<TokenDim> {
        let at = self.at();
        let sized: fn(usize) -> TokenDim = match self.next() {
            "tokens" => return Ok(TokenDim::Tokens),
            "outputs" => return Ok(TokenDim::Outputs),
            "long" => TokenDim::Long,
            "short" => TokenDim::Short,
            "reach" => TokenDim::Reach,
            other => {
                return Err(self.unknown(
                    at,
                    "kind of rows",
                    other,
                    ["tokens", "outputs", "fixed", "stack", "cache"].into_iter(),
                ));
            }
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
