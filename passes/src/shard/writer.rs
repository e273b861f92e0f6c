//! Writes a rank's block: its parameters, and the arithmetic that depends on the rank's number.

use dsc_ir::{
    Class, Collective, Format, Function, Global, GlobalId, Map, Op, Operand, ParallelConfig, Program, RANK, Real,
    Reduction, Source, Type, Value, View,
};

/// How much of a global a rank holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Holding {
    Whole,
    Part {
        axis: usize,
    },
    /// The rank's share of the experts in a stack.
    Share,
}

/// The globals of the sharded program.
pub(super) struct Globals<'p> {
    original: &'p [Global],
    layout: ParallelConfig,
    pub(super) list: Vec<Global>,
    /// The sharded globals that were made from each original global, by how they are held.
    made: Vec<Vec<(Holding, GlobalId)>>,
}

impl<'p> Globals<'p> {
    pub(super) fn new(program: &'p Program, layout: ParallelConfig) -> Self {
        Self { original: &program.globals, layout, list: Vec::new(), made: vec![Vec::new(); program.globals.len()] }
    }

    fn held(&mut self, id: GlobalId, holding: Holding) -> GlobalId {
        if let Some(&(_, made)) = self.made[id.0].iter().find(|(known, _)| *known == holding) {
            return made;
        }
        let mut global = self.original[id.0].clone();
        let Type { class, shape, .. } = &mut global.ty;
        match holding {
            Holding::Whole => {}
            Holding::Part { axis } => (shape[axis], global.cut) = (shape[axis] / self.layout.tp, Some(axis)),
            Holding::Share => (*class, shape[0]) = (Class::Stack(Some(shape[0])), self.layout.share(0, shape[0]).len()),
        }
        let made = GlobalId(self.list.len());
        self.list.push(global);
        self.made[id.0].push((holding, made));
        made
    }
}

/// A rank's block and the operands of its call, while they are being written.
pub(super) struct Writer<'a, 'p> {
    pub(super) function: Function,
    pub(super) operands: Vec<Operand>,
    globals: &'a mut Globals<'p>,
    invariant: bool,
}

impl<'a, 'p> Writer<'a, 'p> {
    pub(super) fn new(name: &str, globals: &'a mut Globals<'p>, invariant: bool) -> Self {
        Self { function: Function::new(name), operands: Vec::new(), globals, invariant }
    }

    pub(super) fn layout(&self) -> ParallelConfig {
        self.globals.layout
    }

    pub(super) fn push(&mut self, op: Op, operands: &[Value]) -> Value {
        self.function.push(op, operands).unwrap_or_else(|error| panic!("sharding made {error}"))
    }

    /// A parameter for what the original call was given, which has the type `whole`.
    pub(super) fn param(&mut self, operand: Operand, whole: &Type, holding: Holding) -> Value {
        match operand {
            Operand::Global(id) => {
                let held = self.globals.held(id, holding);
                self.global(held)
            }
            Operand::Result { .. } => self.bind(operand, whole.clone()),
        }
    }

    /// An element-wise function. Scalars serve every element of the other operands.
    pub(super) fn map(&mut self, function: Map, operands: &[Value]) -> Value {
        let shapes = operands.iter().map(|&operand| self.function[operand].ty.shape.clone());
        let shape = shapes.max_by_key(Vec::len).unwrap_or_default();
        let widen = |&operand: &Value| {
            let held = self.function[operand].ty.shape.len();
            (held..shape.len())
                .fold(operand, |x, axis| self.push(Op::View(View::Broadcast { axis, len: shape[axis] }), &[x]))
        };
        let operands: Vec<Value> = operands.iter().map(widen).collect();
        self.push(Op::Map(function), &operands)
    }

    /// Gives `x` where the integers `a` and `b` are equal, and else zero.
    pub(super) fn if_equal(&mut self, a: Value, b: Value, x: Value) -> Value {
        let difference = self.map(Map::Sub, &[a, b]);
        let narrow = self.map(Map::Round(Format::I32), &[difference]);
        let (real, zero) = (self.map(Map::Round(Format::F32), &[narrow]), self.push(Op::Scalar(Real::new(0.0)), &[]));
        self.map(Map::Where, &[real, zero, x])
    }

    pub(super) fn integer(&mut self, value: usize) -> Value {
        self.integers(vec![value as i64], &[])
    }

    pub(super) fn integers(&mut self, values: Vec<i64>, shape: &[usize]) -> Value {
        self.shared(Type::new(Class::Fixed, Format::I64, shape), Source::Integers(values))
    }

    pub(super) fn rank(&mut self) -> Value {
        self.shared(Type::new(Class::Fixed, Format::I32, &[]), Source::Supplied(RANK.to_owned()))
    }

    /// The rank's index within its replica.
    pub(super) fn local_rank(&mut self) -> Value {
        let operands = [self.rank(), self.integer(self.layout().tp)];
        self.map(Map::Rem, &operands)
    }

    /// Gives `x` on the first rank of a replica and zero on the others, so that an all-reduce counts it once.
    pub(super) fn on_first_rank(&mut self, x: Value) -> Value {
        let (local_rank, first) = (self.local_rank(), self.integer(0));
        self.if_equal(local_rank, first, x)
    }

    /// Gathers the `x` of each rank that `collective` sums over into `[ranks, ...]`, by summing with zeros, which
    /// changes no bits.
    pub(super) fn gather_by_sum(&mut self, collective: Collective, x: Value) -> Value {
        let (ParallelConfig { tp, dp, .. }, mut own) = (self.layout(), self.local_rank());
        let (len, step) = if collective == Collective::AllReduce { (tp, 1) } else { (dp, tp) };
        if collective != Collective::AllReduce {
            let rank = self.rank();
            own = self.map(Map::Sub, &[rank, own]);
        }
        let all = self.integers((0..len).map(|nth| (nth * step) as i64).collect(), &[len]);
        let repeated = self.push(Op::View(View::Broadcast { axis: 0, len }), &[x]);
        let padded = self.if_equal(all, own, repeated);
        self.push(Op::Collective(collective), &[padded])
    }

    /// Sums `x` over ranks with `collective`, an all-reduce or a reduce-scatter.
    pub(super) fn sum(&mut self, collective: Collective, x: Value) -> Value {
        let terms = if collective == Collective::AllReduce { self.layout().tp } else { self.layout().dp };
        // A collective library's order of summing depends on the size of a message, but two terms have only one order.
        if self.invariant && terms > 2 {
            let all = self.gather_by_sum(collective, x);
            return self.push(Op::Reduce(Reduction::Sum, 0), &[all]);
        }
        self.push(Op::Collective(collective), &[x])
    }

    fn shared(&mut self, ty: Type, source: Source) -> Value {
        let id = dsc_ir::intern(&mut self.globals.list, Global { ty, source, cut: None });
        self.global(GlobalId(id))
    }

    fn global(&mut self, id: GlobalId) -> Value {
        self.bind(Operand::Global(id), self.globals.list[id.0].ty.clone())
    }

    fn bind(&mut self, operand: Operand, ty: Type) -> Value {
        let index = dsc_ir::intern(&mut self.operands, operand);
        match self.function.params().get(index) {
            Some(&known) => known,
            None => self.push(Op::Param(index, ty), &[]),
        }
    }
}
