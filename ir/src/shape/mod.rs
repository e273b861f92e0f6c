//! The shape rule of each operation.

mod caches;

use crate::{BlockFloat, Class, Collective, Encoding, Format, Function, Map, Op, Rounding, Rows, TokenDim, Type, View};

/// An operation was given operands that it does not accept.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{op}` of ({}): {rule}", operands.iter().map(Type::to_string).collect::<Vec<_>>().join(", "))]
pub struct ShapeError {
    op: Box<Op>,
    operands: Vec<Type>,
    rule: &'static str,
}

/// The outcome of a shape rule. An error states the rule that was broken.
type Checked<T> = Result<T, &'static str>;

impl Op {
    /// The type of the result, for operands of these types.
    pub fn infer(&self, operands: &[&Type]) -> Result<Type, ShapeError> {
        infer(self, operands).and_then(well_formed).map_err(|rule| ShapeError {
            op: Box::new(self.clone()),
            operands: operands.iter().copied().cloned().collect(),
            rule,
        })
    }
}

fn infer(op: &Op, operands: &[&Type]) -> Checked<Type> {
    match (op, operands) {
        (Op::Param(_, ty), []) => {
            if let Some(format) = ty.format.block_float() {
                encodable(format, &ty.shape)?;
            }
            Ok(ty.clone())
        }
        (Op::Token(dim) | Op::Position(dim), []) => Ok(Type::over(*dim, Format::I32, &[])),
        (Op::Scalar(_), []) => Ok(Type::new(Class::Fixed, Format::F32, &[])),
        (Op::Map(function), _) if operands.len() == function.arity() => map(*function, operands),
        (Op::Quantize(rounding), [x]) => {
            require(x.format.is_real() && !x.shape.is_empty(), "rounds real numbers along an axis")?;
            if let Rounding::BlockFloat(format) = *rounding {
                require(format.rows == 1, "rounds row by row")?;
                encodable(format, &x.shape)?;
            }
            Ok(Type::over(rows(x)?, Format::F32, &x.shape))
        }
        (Op::Repeat(repeat), [x]) => {
            require(
                x.format == Format::F32 && is_loop_body(&repeat.body, &x.shape),
                "the body must lead from x to its like",
            )?;
            Ok(Type::over(rows(x)?, Format::F32, &x.shape))
        }
        (Op::Reduce(_, axis), [x]) => {
            require(x.format.is_real() && *axis < x.shape.len(), "needs real numbers that have this axis")?;
            let shape = [&x.shape[..*axis], &x.shape[axis + 1..]].concat();
            Ok(Type { class: shared_class(operands)?, format: Format::F32, shape })
        }
        (Op::View(view), [x]) => {
            Ok(Type { class: shared_class(operands)?, format: x.format, shape: view_shape(view, &x.shape)? })
        }
        (Op::Concat(axis), [a, b]) => {
            let agree = a.shape.len() == b.shape.len()
                && a.shape.iter().zip(&b.shape).enumerate().all(|(i, (a, b))| i == *axis || a == b);
            require(agree && *axis < a.shape.len(), "the other axes must agree")?;
            require(a.format == b.format && !a.format.is_encoded(), "the formats must agree, and not be encoded")?;
            let mut shape = a.shape.clone();
            shape[*axis] += b.shape[*axis];
            Ok(Type { class: shared_class(operands)?, format: a.format, shape })
        }
        (Op::TopK(k), [x]) => {
            let (&len, outer) = x.shape.split_last().ok_or("needs an axis")?;
            require(x.format.is_real() && *k <= len, "needs at least k real numbers")?;
            Ok(Type::over(rows(x)?, Format::I32, &[outer, &[*k]].concat()))
        }
        (Op::Take, [x, indices]) => {
            let outer = |ty: &Type| ty.shape.split_last().map(|(_, outer)| outer.to_vec());
            require(outer(x).is_some() && outer(x) == outer(indices), "all axes but the last must agree")?;
            require(indices.format == Format::I32 && !x.format.is_encoded(), "takes plain numbers by integers")?;
            Ok(Type::new(shared_class(operands)?, x.format, &indices.shape))
        }
        (Op::Gather, [table, index]) => {
            require(table.class == Class::Fixed && !table.shape.is_empty(), "the table is fixed and has an axis")?;
            require(index.format.is_integer(), "indices are integers")?;
            let format = if table.format.is_encoded() { Format::F32 } else { table.format };
            Ok(Type::over(rows(index)?, format, &[&index.shape, &table.shape[1..]].concat()))
        }
        (Op::GatherRows, [x, indices]) => {
            require(dim(x)? == TokenDim::Tokens && x.format.is_real(), "needs real numbers for every token")?;
            require(indices.format == Format::I32 && indices.shape.len() == 1, "needs a list of integers")?;
            require(dim(indices)? == dim(indices)?.own(), "needs the rows of one replica")?;
            Ok(Type::over(dim(indices)?, Format::F32, &[&indices.shape[..], &x.shape].concat()))
        }
        (Op::Matmul, [x, w]) => {
            require(w.class == Class::Fixed, "the weights are fixed")?;
            match (&x.shape[..], &w.shape[..]) {
                (&[k], &[n, depth]) if k == depth => matmul(x, w, &[n]),
                (&[h, k], &[heads, n, depth]) if (h, k) == (heads, depth) => matmul(x, w, &[h, n]),
                (&[m, k], &[n, depth]) if k == depth => matmul(x, w, &[m, n]),
                _ => Err("needs [k] or [m, k] and [n, k], or [h, k] and [h, n, k]"),
            }
        }
        (Op::RoutedMatmul, [x, w, indices]) => {
            let (Class::Stack(_), &[_, n, k], &[choices]) = (w.class, &w.shape[..], &indices.shape[..]) else {
                return Err("needs a stack and a list of choices");
            };
            require(indices.format == Format::I32 && indices.class == x.class, "each row has integer choices")?;
            require(x.shape == [choices, k], "the input is [choices, k]")?;
            matmul(x, w, &[choices, n])
        }
        (Op::Sort(count), [indices]) => match (indices.format, &indices.shape[..]) {
            (Format::I32, &[choices]) => Ok(Type::new(Class::Groups(dim(indices)?), Format::I32, &[choices, *count])),
            _ => Err("needs a list of integers"),
        },
        (Op::Dispatch, [x, groups]) => {
            let sorted = sorted_rows(groups)?;
            require(dim(x)? == sorted.dim && x.shape.first() == groups.shape.first(), "needs one part a choice")?;
            Ok(Type::over(sorted, x.format, &x.shape[1..]))
        }
        (Op::GroupedMatmul, [x, w, groups]) => {
            let (Class::Stack(_), &[_, n, k]) = (w.class, &w.shape[..]) else { return Err("needs a stack") };
            require(rows(x)? == sorted_rows(groups)? && x.shape == [k], "the input is [k], in sorted rows")?;
            require(groups.shape[1] == w.groups(), "needs a matrix for each group")?;
            matmul(x, w, &[n])
        }
        (Op::Collect, [x, groups]) => {
            let sorted = sorted_rows(groups)?;
            require(rows(x)? == sorted, "the input is in sorted rows")?;
            Ok(Type::over(sorted.dim, x.format, &[&[sorted.fan_out()], &x.shape[..]].concat()))
        }
        (Op::Restrict(to), [x]) => {
            require(dim(x)?.contains(*to), "the input has a row for each of these tokens")?;
            Ok(Type::over(*to, x.format, &x.shape))
        }
        (Op::Merge, [long, short]) => {
            let divide = matches!((dim(long)?, dim(short)?), (TokenDim::Long(a), TokenDim::Short(b)) if a == b);
            require(divide, "the token dimensions must divide the tokens")?;
            require(long.shape == short.shape, "the shapes must agree")?;
            require(long.format == Format::F32 && short.format == Format::F32, "needs f32")?;
            Ok(Type::over(TokenDim::Tokens, Format::F32, &long.shape))
        }
        (Op::Write, [cache, x]) => caches::write(cache, x),
        (Op::Recall(dim), [ring]) => caches::recall(*dim, ring),
        (Op::Attend(options), [queries, keys, values, up @ ..]) => caches::attend(options, queries, keys, values, up),
        (Op::AttendSets(options), [_, ..]) => caches::attend_sets(options, operands),
        (Op::Select(options), [queries, weights, keys, pool @ ..]) => {
            caches::select(options, [queries, weights, keys], pool)
        }
        (Op::Collective(collective), [x]) => Ok(Type::over(dim_after(*collective, x)?, x.format, &x.shape)),
        // Every operation is listed, so that a new one does not compile until it has a rule.
        (Op::Param(..) | Op::Token(_) | Op::Position(_) | Op::Scalar(_), _)
        | (Op::Map(_) | Op::Quantize(_) | Op::Repeat(_) | Op::Reduce(..) | Op::View(_) | Op::Concat(_), _)
        | (Op::TopK(_) | Op::Take | Op::Gather | Op::GatherRows | Op::Matmul | Op::RoutedMatmul, _)
        | (Op::Sort(_) | Op::Dispatch | Op::GroupedMatmul | Op::Collect | Op::Restrict(_) | Op::Merge, _)
        | (Op::Write | Op::Recall(_) | Op::Attend(_) | Op::AttendSets(_) | Op::Select(_) | Op::Collective(_), _) => {
            Err("wrong number of operands")
        }
    }
}

fn dim_after(collective: Collective, x: &Type) -> Checked<TokenDim> {
    let from = dim(x)?;
    require(collective == Collective::AllGather || x.format == Format::F32, "sums f32")?;
    match collective {
        Collective::AllReduce => from.pooled().map(|_| from),
        Collective::AllGather => from.pooled(),
        Collective::ReduceScatter(to) => (to.pooled() == Some(from)).then_some(to),
    }
    .ok_or("is not a collective for these rows")
}

fn well_formed(ty: Type) -> Checked<Type> {
    let elements = ty.shape.iter().try_fold(1usize, |product, &len| product.checked_mul(len));
    require(elements.is_some_and(|count| (1..1 << 48).contains(&count)), "a size is zero or absurd")?;
    let is_matrix = ty.rows().is_none() && ty.shape.len() > 1;
    require(is_matrix || !ty.format.is_encoded(), "only matrices and caches are encoded")?;
    match ty.class {
        Class::Fixed | Class::Rows(_) => {}
        Class::Stack(_) => require(ty.shape.len() == 3, "a stack has three axes")?,
        Class::Cache(cache) => caches::well_formed(&ty, cache.keep)?,
        Class::Groups(_) => require(ty.shape.len() == 2, "groups are [choices, groups]")?,
    }
    Ok(ty)
}

fn map(function: Map, operands: &[&Type]) -> Checked<Type> {
    require(operands.iter().all(|ty| ty.shape == operands[0].shape), "the shapes must agree")?;
    let all = |is_kind: fn(Format) -> bool| operands.iter().all(|ty| is_kind(ty.format));
    let format = match function {
        Map::Round(Format::I32) if all(Format::is_integer) => Format::I32,
        Map::Round(format) => {
            let can_round = format.is_real() && all(|from| from.is_real() || from == Format::I32);
            can_round.then_some(format).ok_or("rounds a real number or an i32 to a real format")?
        }
        Map::Add | Map::Sub | Map::Mul | Map::Xor | Map::Rem if all(Format::is_integer) => Format::I64,
        Map::Xor | Map::Rem => return Err("needs integers"),
        _ => all(Format::is_real).then_some(Format::F32).ok_or("needs real numbers")?,
    };
    Ok(Type::new(shared_class(operands)?, format, &operands[0].shape))
}

fn encodable(format: BlockFloat, shape: &[usize]) -> Checked<()> {
    require(format.is_valid(), "a block has an even width")?;
    let geometry = Encoding::BlockFloat(format).geometry();
    require(shape.last().is_some_and(|&len| geometry.fills_bytes(len)), "an encoded row fills whole bytes")
}

/// Whether `body` can be repeated on a tensor of this shape.
fn is_loop_body(body: &Function, shape: &[usize]) -> bool {
    let state = Type::new(Class::Fixed, Format::F32, shape);
    let is_local = |op: &Op| matches!(op, Op::Param(..) | Op::Scalar(_) | Op::Map(_) | Op::Reduce(..) | Op::View(_));
    body.verify().is_ok()
        && body.types(body.params()) == [&state]
        && body.types(&body.results) == [&state]
        && body.insts().all(|(_, inst)| is_local(&inst.op))
}

fn view_shape(view: &View, shape: &[usize]) -> Checked<Vec<usize>> {
    let mut result = shape.to_vec();
    match *view {
        View::Reshape(ref new) => {
            let elements = new.iter().try_fold(1usize, |product, &len| product.checked_mul(len));
            require(elements == Some(shape.iter().product()), "the number of elements must stay")?;
            result.clone_from(new);
        }
        View::Slice { axis, start, len } => {
            require(shape.get(axis).is_some_and(|&extent| start.saturating_add(len) <= extent), "out of range")?;
            result[axis] = len;
        }
        View::Broadcast { axis, len } => {
            require(axis <= shape.len(), "no such axis")?;
            result.insert(axis, len);
        }
        View::Transpose(a, b) => {
            require(a.max(b) < shape.len(), "no such axis")?;
            result.swap(a, b);
        }
    }
    Ok(result)
}

fn matmul(x: &Type, w: &Type, shape: &[usize]) -> Checked<Type> {
    require(x.format.is_real() && !w.format.is_integer(), "needs real numbers")?;
    Ok(Type::over(rows(x)?, Format::F32, shape))
}

/// The class of an element-wise result: the rows that the operands share, or `Fixed` if none has any.
fn shared_class(operands: &[&Type]) -> Checked<Class> {
    operands.iter().try_fold(Class::Fixed, |shared, ty| match ty.class {
        Class::Fixed => Ok(shared),
        Class::Rows(_) if shared == Class::Fixed || shared == ty.class => Ok(ty.class),
        Class::Rows(_) => Err("the rows must agree"),
        Class::Stack(_) | Class::Cache(_) | Class::Groups(_) => Err("needs plain tensors"),
    })
}

fn rows(ty: &Type) -> Checked<Rows> {
    ty.rows().ok_or("needs an operand with rows")
}

fn dim(ty: &Type) -> Checked<TokenDim> {
    let rows = rows(ty)?;
    require(rows.choices.is_none(), "needs rows that are not sorted")?;
    Ok(rows.dim)
}

fn sorted_rows(groups: &Type) -> Checked<Rows> {
    match groups.class {
        Class::Groups(dim) => Ok(Rows { dim, choices: Some(groups.shape[0]) }),
        _ => Err("needs the result of a sort"),
    }
}

fn require(holds: bool, rule: &'static str) -> Checked<()> {
    if holds { Ok(()) } else { Err(rule) }
}
