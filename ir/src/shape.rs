//! The shape rule of each operation.

use crate::{Attend, Class, Format, Map, Op, Rows, Space, Type, View};

/// An operation was given operands that it does not accept.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{op}` of ({}): {rule}", operands.iter().map(Type::to_string).collect::<Vec<_>>().join(", "))]
pub struct ShapeError {
    op: Box<Op>,
    operands: Vec<Type>,
    rule: &'static str,
}

/// On failure, the rule that was broken.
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
        (Op::Param(_, ty), []) => Ok(ty.clone()),
        (Op::Token(space) | Op::Position(space), []) => Ok(Type::over(*space, Format::I32, &[])),
        (Op::Scalar(_), []) => Ok(Type::new(Class::Fixed, Format::F32, &[])),
        (Op::Map(function), _) if operands.len() == function.arity() => map(*function, operands),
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
            require(a.format == b.format, "the formats must agree")?;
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
            require(indices.format == Format::I32, "indices are integers")?;
            Ok(Type::new(shared_class(operands)?, x.format, &indices.shape))
        }
        (Op::Gather, [table, index]) => {
            require(table.class == Class::Fixed && !table.shape.is_empty(), "the table is fixed and has an axis")?;
            require(index.format == Format::I32 && index.shape.is_empty(), "the index is one integer")?;
            Ok(Type::over(rows(index)?, table.format, &table.shape[1..]))
        }
        (Op::Contract, [x, w]) => {
            require(w.class == Class::Fixed, "the weights are fixed")?;
            match (&x.shape[..], &w.shape[..]) {
                (&[k], &[n, depth]) if k == depth => product(x, w, &[n]),
                (&[h, k], &[heads, n, depth]) if (h, k) == (heads, depth) => product(x, w, &[h, n]),
                _ => Err("needs [k] and [n, k], or [h, k] and [h, n, k]"),
            }
        }
        (Op::ContractChosen, [x, w, indices]) => {
            let (Class::Stack, &[_, n, k], &[choices]) = (w.class, &w.shape[..], &indices.shape[..]) else {
                return Err("needs a stack and a list of choices");
            };
            require(indices.format == Format::I32 && indices.class == x.class, "each row has integer choices")?;
            require(x.shape == [choices, k], "the input is [choices, k]")?;
            product(x, w, &[choices, n])
        }
        (Op::Sort(count), [indices]) => match (indices.format, &indices.shape[..]) {
            (Format::I32, &[choices]) => Ok(Type::new(Class::Groups(space(indices)?), Format::I32, &[choices, *count])),
            _ => Err("needs a list of integers"),
        },
        (Op::Dispatch, [x, groups]) => {
            let sorted = sorted_rows(groups)?;
            require(space(x)? == sorted.space && x.shape.first() == groups.shape.first(), "needs one part a choice")?;
            Ok(Type::over(sorted, x.format, &x.shape[1..]))
        }
        (Op::ContractGroups, [x, w, groups]) => {
            let (Class::Stack, &[count, n, k]) = (w.class, &w.shape[..]) else { return Err("needs a stack") };
            require(rows(x)? == sorted_rows(groups)? && x.shape == [k], "the input is [k], in sorted rows")?;
            require(groups.shape[1] == count, "needs a matrix for each group")?;
            product(x, w, &[n])
        }
        (Op::Collect, [x, groups]) => {
            let sorted = sorted_rows(groups)?;
            require(rows(x)? == sorted, "the input is in sorted rows")?;
            Ok(Type::over(sorted.space, x.format, &[&[sorted.fan_out()], &x.shape[..]].concat()))
        }
        (Op::Restrict(to), [x]) => {
            require(space(x)? == Space::Tokens, "the input has a row for each token")?;
            Ok(Type::over(*to, x.format, &x.shape))
        }
        (Op::Merge, [long, short]) => {
            let divide = matches!((space(long)?, space(short)?), (Space::Long(a), Space::Short(b)) if a == b);
            require(divide, "the spaces must divide the tokens")?;
            require(long.shape == short.shape, "the shapes must agree")?;
            require(long.format == Format::F32 && short.format == Format::F32, "needs f32")?;
            Ok(Type::over(Space::Tokens, Format::F32, &long.shape))
        }
        (Op::Write, [cache, x]) => {
            require(cache.class == Class::Cache && x.shape == cache.shape, "needs a cache and rows of its shape")?;
            require(space(x)? == Space::Tokens && x.format.is_real(), "every token writes real numbers")?;
            Ok((*cache).clone())
        }
        (Op::Attend(options), [queries, keys, values, up @ ..]) => attend(options, queries, keys, values, up),
        _ => Err("wrong number of operands"),
    }
}

fn well_formed(ty: Type) -> Checked<Type> {
    let elements = ty.shape.iter().try_fold(1usize, |product, &len| product.checked_mul(len));
    require(elements.is_some_and(|count| (1..1 << 48).contains(&count)), "a size is zero or absurd")?;
    match ty.class {
        Class::Fixed | Class::Rows(_) => {}
        Class::Stack => require(ty.shape.len() == 3, "a stack has three axes")?,
        Class::Cache => require(ty.shape.len() == 2 && ty.format.is_real(), "a cache holds real [groups, width]")?,
        Class::Groups(_) => require(ty.shape.len() == 2, "groups are [choices, groups]")?,
    }
    Ok(ty)
}

fn map(function: Map, operands: &[&Type]) -> Checked<Type> {
    require(operands.iter().all(|ty| ty.shape == operands[0].shape), "the shapes must agree")?;
    let format = if let Map::Round(format) = function {
        require(format.is_real(), "rounds to a real format")?;
        format
    } else {
        require(operands.iter().all(|ty| ty.format.is_real()), "needs real numbers")?;
        Format::F32
    };
    Ok(Type::new(shared_class(operands)?, format, &operands[0].shape))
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

fn product(x: &Type, w: &Type, shape: &[usize]) -> Checked<Type> {
    require(x.format.is_real() && w.format.is_real(), "needs real numbers")?;
    Ok(Type::over(rows(x)?, Format::F32, shape))
}

fn attend(options: &Attend, queries: &Type, keys: &Type, values: &Type, up: &[&Type]) -> Checked<Type> {
    require(keys.class == Class::Cache && values.class == Class::Cache, "keys and values are caches")?;
    require(keys.shape[0] == values.shape[0] && keys.format == values.format, "the caches must agree")?;
    let (groups, key_row, value_row) = (keys.shape[0], keys.shape[1], values.shape[1]);
    let &[heads, width] = &queries.shape[..] else { return Err("queries are [heads, width]") };
    require(queries.format.is_real() && heads % groups == 0, "each group has as many heads of real queries")?;
    match up {
        [] => require(width == key_row && options.value_width <= value_row, "the widths must fit the caches")?,
        [key_up, value_up] => {
            require(up.iter().all(|ty| ty.class == Class::Fixed && ty.format.is_real()), "projections are fixed")?;
            let &[key_heads, n, latent] = &key_up.shape[..] else { return Err("key_up is [heads, n, r]") };
            require(latent <= key_row.min(value_row), "the latent must fit the caches")?;
            require(key_heads == heads && width == n + key_row - latent, "key_up must fit the queries")?;
            require(value_up.shape == [heads, options.value_width, latent], "value_up is [heads, value_width, r]")?;
            require(options.split.is_none(), "projected attention cannot be split")?;
        }
        _ => return Err("wrong number of operands"),
    }
    let shape = match options.split {
        None => vec![heads, options.value_width],
        Some(split) => {
            require(split.span > 0, "a split needs a span")?;
            vec![groups.saturating_mul(split.parts), heads / groups, options.value_width + 1]
        }
    };
    Ok(Type::over(space(queries)?, Format::F32, &shape))
}

/// The rows that all operands with rows have, or `Fixed` if none has any.
fn shared_class(operands: &[&Type]) -> Checked<Class> {
    operands.iter().try_fold(Class::Fixed, |shared, ty| match ty.class {
        Class::Fixed => Ok(shared),
        Class::Rows(_) if shared == Class::Fixed || shared == ty.class => Ok(ty.class),
        Class::Rows(_) => Err("the rows must agree"),
        Class::Stack | Class::Cache | Class::Groups(_) => Err("needs plain tensors"),
    })
}

fn rows(ty: &Type) -> Checked<Rows> {
    ty.rows().ok_or("needs an operand with rows")
}

fn space(ty: &Type) -> Checked<Space> {
    let rows = rows(ty)?;
    require(rows.choices.is_none(), "needs rows that are not sorted")?;
    Ok(rows.space)
}

fn sorted_rows(groups: &Type) -> Checked<Rows> {
    match groups.class {
        Class::Groups(space) => Ok(Rows { space, choices: Some(groups.shape[0]) }),
        _ => Err("needs the result of a sort"),
    }
}

fn require(holds: bool, rule: &'static str) -> Checked<()> {
    if holds { Ok(()) } else { Err(rule) }
}
