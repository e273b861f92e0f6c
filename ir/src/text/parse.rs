//! Parses the text form, and verifies what it read.

use std::str::FromStr;

use super::{FORMATS, PLAIN_OPS, REDUCTIONS};
use crate::{
    Attend, BlockId, Call, Class, Function, Global, GlobalId, Map, Op, Operand, Program, Real, Rows, Source, Space,
    Split, Type, Value, View,
};

/// Text that is not valid IR.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct ParseError {
    line: usize,
    problem: String,
}

type Parsed<T> = Result<T, ParseError>;

impl FromStr for Program {
    type Err = ParseError;

    fn from_str(text: &str) -> Parsed<Self> {
        Parser { text, rest: text }.whole(Parser::program)
    }
}

impl FromStr for Function {
    type Err = ParseError;

    fn from_str(text: &str) -> Parsed<Self> {
        Parser { text, rest: text }.whole(Parser::function)
    }
}

struct Parser<'a> {
    text: &'a str,
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn whole<T>(mut self, item: fn(&mut Self) -> Parsed<T>) -> Parsed<T> {
        let item = item(&mut self)?;
        if self.peek().is_empty() { Ok(item) } else { Err(self.expected("the end")) }
    }

    fn program(&mut self) -> Parsed<Program> {
        let (mut globals, mut blocks, mut calls) = (Vec::new(), Vec::new(), Vec::new());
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
        let program = Program { globals, blocks, calls, output: self.operand()? };
        program.verify().map_err(|error| self.error(error))?;
        Ok(program)
    }

    fn global(&mut self) -> Parsed<Global> {
        let source = if self.eat("weight") {
            Source::Weight(self.string()?)
        } else if self.eat("stack") {
            Source::Stack(self.bracketed(Self::string)?)
        } else if self.eat("constant") {
            Source::Constant(self.bracketed(Self::real)?)
        } else {
            self.expect("cache")?;
            Source::Cache
        };
        self.expect(":")?;
        let ty = Op::Param(0, self.ty()?).infer(&[]).map_err(|error| self.error(error))?;
        Ok(Global { source, ty })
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
            _ => lookup(&PLAIN_OPS, name).ok_or_else(|| self.error(format!("unknown operation `{name}`")))?,
        })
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
        let format = self.named("a format", &FORMATS)?;
        let class = if self.eat("fixed") {
            Class::Fixed
        } else if self.eat("stack") {
            Class::Stack
        } else if self.eat("cache") {
            Class::Cache
        } else if self.eat("groups") {
            Class::Groups(self.space()?)
        } else {
            Class::Rows(Rows { space: self.space()?, choices: if self.eat("*") { Some(self.number()?) } else { None } })
        };
        Ok(Type { class, format, shape: self.bracketed(Self::number)? })
    }

    fn space(&mut self) -> Parsed<Space> {
        let sized: fn(usize) -> Space = match self.next() {
            "tokens" => return Ok(Space::Tokens),
            "wanted" => return Ok(Space::Wanted),
            "long" => Space::Long,
            "short" => Space::Short,
            other => return Err(self.error(format!("unknown row space `{other}`"))),
        };
        self.expect("(")?;
        let space = sized(self.number()?);
        self.expect(")")?;
        Ok(space)
    }

    /// `N =`, where definitions are numbered in order.
    fn label(&mut self, index: usize) -> Parsed<()> {
        self.expect(&index.to_string())?;
        self.expect("=")
    }

    fn bracketed<T>(&mut self, item: fn(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        self.expect("[")?;
        let items = if self.peek() == "]" { Vec::new() } else { self.separated(item)? };
        self.expect("]")?;
        Ok(items)
    }

    fn separated<T>(&mut self, item: impl Fn(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn string(&mut self) -> Parsed<String> {
        self.expect("\"")?;
        let (mut string, mut characters) = (String::new(), self.rest.chars());
        loop {
            match characters.next() {
                Some('"') => break,
                Some('\\') => string.extend(characters.next()),
                Some(character) => string.push(character),
                None => return Err(self.error("the string does not end")),
            }
        }
        self.rest = characters.as_str();
        Ok(string)
    }

    fn number(&mut self) -> Parsed<usize> {
        // Sizes stay far enough below the word size that shape rules can add them.
        self.token("a number", |token| token.parse().ok().filter(|&number| number < 1 << 48))
    }

    fn real(&mut self) -> Parsed<Real> {
        self.token("a real number", |token| token.parse().ok().map(Real::new))
    }

    fn named<T: Clone>(&mut self, what: &str, table: &[(&str, T)]) -> Parsed<T> {
        self.token(what, |token| lookup(table, token))
    }

    fn token<T>(&mut self, what: &str, read: impl FnOnce(&str) -> Option<T>) -> Parsed<T> {
        let item = read(self.peek()).ok_or_else(|| self.expected(what))?;
        self.next();
        Ok(item)
    }

    fn expect(&mut self, token: &str) -> Parsed<()> {
        if self.eat(token) { Ok(()) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    fn eat(&mut self, token: &str) -> bool {
        let found = self.peek() == token;
        if found {
            self.next();
        }
        found
    }

    fn peek(&self) -> &'a str {
        split_token(self.rest).0
    }

    fn next(&mut self) -> &'a str {
        let token;
        (token, self.rest) = split_token(self.rest);
        token
    }

    fn expected(&self, what: &str) -> ParseError {
        let (found, rest) = split_token(self.rest);
        Self { rest, ..*self }.error(format!("expected {what}, found `{found}`"))
    }

    fn error(&self, problem: impl ToString) -> ParseError {
        let read = &self.text[..self.text.len() - self.rest.len()];
        ParseError { line: 1 + read.matches('\n').count(), problem: problem.to_string() }
    }
}

fn lookup<T: Clone>(table: &[(&str, T)], name: &str) -> Option<T> {
    table.iter().find(|(known, _)| *known == name).map(|(_, item)| item.clone())
}

/// The next word or punctuation mark, which is empty at the end, and what follows it.
fn split_token(mut text: &str) -> (&str, &str) {
    text = text.trim_start();
    while text.starts_with(';') {
        text = text.split_once('\n').map_or("", |(_, rest)| rest).trim_start();
    }
    let word = text.find(|c: char| !c.is_alphanumeric() && !"_.-".contains(c)).unwrap_or(text.len());
    text.split_at(if word > 0 { word } else { text.chars().next().map_or(0, char::len_utf8) })
}
