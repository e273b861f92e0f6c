//! The syntax tree of PTX, and its parser. They cover what NVRTC emits for kernels in which every call is inlined.

mod parser;
mod tokens;

pub(crate) use parser::parse;

#[derive(Default)]
pub(crate) struct Module<'a> {
    pub target: &'a str,
    pub variables: Vec<Variable<'a>>,
    pub entries: Vec<Entry<'a>>,
}

pub(crate) struct Entry<'a> {
    pub name: &'a str,
    pub params: Vec<Variable<'a>>,
    pub max_threads: Option<u32>,
    pub body: Vec<Statement<'a>>,
}

pub(crate) struct Variable<'a> {
    pub name: &'a str,
    pub space: Space,
    /// The variable's size, or `None` for an array without a length, which is how dynamic shared memory is declared.
    pub bytes: Option<usize>,
    /// The leading bytes of a global variable. The rest are zero.
    pub initial: Vec<u8>,
}

pub(crate) enum Statement<'a> {
    OpenScope,
    CloseScope,
    /// One register, or `count` of them whose names are this one and a number.
    Registers {
        name: &'a str,
        count: Option<u64>,
        ty: Type,
    },
    Variable(Variable<'a>),
    Label(&'a str),
    Instruction(Instruction<'a>),
}

pub(crate) struct Instruction<'a> {
    pub line: u32,
    /// A predicate, and the value that it must have.
    pub guard: Option<(&'a str, bool)>,
    pub opcode: &'a str,
    pub operands: Vec<Operand<'a>>,
}

pub(crate) enum Operand<'a> {
    Name(&'a str),
    /// The bits of an integer or a float.
    Number(u64),
    Vector(Vec<Operand<'a>>),
    /// A value and a predicate, written `a|p`.
    Pair(&'a str, &'a str),
    /// A register or variable plus an offset, with or without brackets.
    Offset(&'a str, u64),
}

/// A state space. Constant memory counts as global.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Space {
    Generic,
    Global,
    Shared,
    Local,
    Param,
}

impl Space {
    pub(crate) fn named(name: &str) -> Option<Self> {
        match name {
            "global" | "const" => Some(Self::Global),
            "shared" | "shared::cta" => Some(Self::Shared),
            "local" => Some(Self::Local),
            "param" | "param::entry" => Some(Self::Param),
            _ => None,
        }
    }
}

/// The type of a register or an instruction. Untyped bits count as unsigned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Type {
    Pred,
    U8,
    U16,
    U32,
    U64,
    S8,
    S16,
    S32,
    S64,
    E4m3x2,
    F16,
    F16x2,
    Bf16,
    Bf16x2,
    F32,
    F64,
}

impl Type {
    pub(crate) fn named(name: &str) -> Option<Self> {
        Some(match name {
            "pred" => Self::Pred,
            "u8" | "b8" => Self::U8,
            "u16" | "b16" => Self::U16,
            "u32" | "b32" => Self::U32,
            "u64" | "b64" => Self::U64,
            "s8" => Self::S8,
            "s16" => Self::S16,
            "s32" => Self::S32,
            "s64" => Self::S64,
            "e4m3x2" => Self::E4m3x2,
            "f16" => Self::F16,
            "f16x2" => Self::F16x2,
            "bf16" => Self::Bf16,
            "bf16x2" => Self::Bf16x2,
            "f32" => Self::F32,
            "f64" => Self::F64,
            _ => return None,
        })
    }

    pub(crate) fn bytes(self) -> usize {
        match self {
            Self::Pred | Self::U8 | Self::S8 => 1,
            Self::U16 | Self::S16 | Self::E4m3x2 | Self::F16 | Self::Bf16 => 2,
            Self::U32 | Self::S32 | Self::F16x2 | Self::Bf16x2 | Self::F32 => 4,
            Self::U64 | Self::S64 | Self::F64 => 8,
        }
    }

    pub(crate) fn is_signed(self) -> bool {
        matches!(self, Self::S8 | Self::S16 | Self::S32 | Self::S64)
    }

    pub(crate) fn is_integer(self) -> bool {
        self.is_signed() || matches!(self, Self::U8 | Self::U16 | Self::U32 | Self::U64)
    }

    /// Extends the low bits that hold a value of this type to 64.
    #[inline(always)]
    pub(crate) fn extend(self, bits: u64) -> u64 {
        let spare = 64 - 8 * self.bytes();
        if self.is_signed() { ((bits << spare) as i64 >> spare) as u64 } else { bits << spare >> spare }
    }
}
