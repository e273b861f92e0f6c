//! The meaning of each operation.

use std::rc::Rc;

use super::{Cached, Data, Evaluation, Precision, Sorted, Step, attend::attend, sparse};
use crate::{Attend, Class, Format, Inst, Map, Op, Products, Reduction, Retention, Sets, TokenDim, Type, View};

/// The columns that a matmul computes together: few enough that their weights stay in a core's cache while every vector
/// passes by.
const COLUMNS_AT_ONCE: usize = 8;

/// An operand, with the type that says how to read it.
pub(super) type Typed<'a, 'w> = (&'a Type, &'a Data<'w>);

pub(super) fn apply<'w>(
    inst: &Inst,
    operands: &[Typed<'_, 'w>],
    arguments: &[Data<'w>],
    step: &Step,
    precision: Precision,
) -> Data<'w> {
    let ty = &inst.ty;
    let row = |operand: usize, row: usize| operands[operand].1.row(operands[operand].0, row);
    let each_row = |compute: &dyn Fn(usize) -> Vec<f64>| -> Vec<f64> {
        (0..ty.rows().map_or(1, |rows| step.count(rows))).map(compute).collect::<Vec<_>>().concat()
    };
    let rounded = |format: Format, mut numbers: Vec<f64>| {
        match (precision, format.block_float()) {
            (Precision::Typed, Some(format)) => return format.round(&numbers),
            (Precision::Typed, None) => numbers.iter_mut().for_each(|number| *number = format.round(*number)),
            (Precision::F64, _) => {}
        }
        numbers
    };
    let products = |stated| match precision {
        Precision::Typed => stated,
        Precision::F64 => Products::F32,
    };
    let numbers = match &inst.op {
        Op::Param(index, _) => return arguments[*index].clone(),
        Op::Token(dim) => step.rows(*dim).iter().map(|row| row.token.into()).collect(),
        Op::Position(dim) => step.rows(*dim).iter().map(|row| row.position as f64).collect(),
        Op::Scalar(value) => vec![value.get().into()],
        Op::Map(function) => each_row(&|r| {
            let rows: Vec<_> = (0..operands.len()).map(|operand| row(operand, r)).collect();
            let element = |i: usize| match ty.format {
                Format::I64 => {
                    integer_map(*function, [0, 1].map(|operand| integer(operands[operand].0, rows[operand][i])))
                }
                Format::I32 => f64::from(integer(operands[0].0, rows[0][i]) as i32),
                _ => map(*function, |operand| rows[operand][i]),
            };
            (0..ty.elements()).map(element).collect()
        }),
        Op::Quantize(rounding) => each_row(&|r| match precision {
            Precision::Typed => row(0, r).chunks(width(ty)).flat_map(|x| rounding.round(x)).collect(),
            Precision::F64 => row(0, r).into_owned(),
        }),
        Op::Repeat(repeat) => each_row(&|r| {
            let turn = |state, _| Evaluation::new(&repeat.body, step, precision).finish(&[state]).remove(0);
            (0..repeat.times).fold(Data::Dense(row(0, r).into()), turn).numbers().into_owned()
        }),
        Op::Reduce(reduction, axis) => each_row(&|r| reduce(*reduction, &row(0, r), &operands[0].0.shape[*axis..])),
        Op::View(View::Reshape(_)) | Op::Collective(_) => return operands[0].1.clone(),
        Op::View(view) => each_row(&|r| apply_view(view, &row(0, r), &operands[0].0.shape, &ty.shape)),
        Op::Concat(axis) => each_row(&|r| {
            let outer: usize = ty.shape[..*axis].iter().product();
            let (a, b) = (row(0, r), row(1, r));
            a.chunks(a.len() / outer).zip(b.chunks(b.len() / outer)).flat_map(|(a, b)| [a, b].concat()).collect()
        }),
        Op::TopK(k) => each_row(&|r| row(0, r).chunks(width(operands[0].0)).flat_map(|x| top_k(x, *k)).collect()),
        Op::Take => each_row(&|r| {
            let (x, indices) = (row(0, r), row(1, r));
            let lists = x.chunks(width(operands[0].0)).zip(indices.chunks(width(ty)));
            lists.flat_map(|(x, indices)| indices.iter().map(|&index| x[clamp(index, x.len())])).collect()
        }),
        Op::Gather => each_row(&|r| {
            let (table_ty, table) = operands[0];
            let (entries, len) = (table_ty.shape[0], table_ty.elements() / table_ty.shape[0]);
            let entry =
                |&index: &f64| table.run(clamp(integer(operands[1].0, index) as f64, entries), len).into_owned();
            row(1, r).iter().flat_map(entry).collect()
        }),
        Op::GatherRows => {
            let tokens = step.rows(dim(ty));
            each_row(&|r| {
                let named = |&index: &f64| match step.tokens_of(tokens[r].sequence).nth(index as usize) {
                    Some(source) if index >= 0.0 => row(0, source).into_owned(),
                    _ => vec![0.0; operands[0].0.elements()],
                };
                row(1, r).iter().flat_map(named).collect()
            })
        }
        Op::Matmul => {
            let heads = if let [heads, _, _] = operands[1].0.shape[..] { heads } else { 1 };
            matmul(operands[0], operands[1], |vector| vector % heads)
        }
        Op::RoutedMatmul => {
            let choices = operands[2].1.numbers();
            matmul(operands[0], operands[1], |vector| clamp(choices[vector], operands[1].0.groups()))
        }
        Op::Sort(count) => return Data::Groups(Rc::new(sort(&operands[0].1.numbers(), *count))),
        Op::Dispatch => each_row(&|r| operands[0].1.run(groups(operands[1]).slots[r], ty.elements()).into_owned()),
        Op::GroupedMatmul => {
            let starts = &groups(operands[2]).starts;
            matmul(operands[0], operands[1], |vector| starts.partition_point(|&start| start <= vector) - 1)
        }
        Op::Collect => {
            let mut by_slot: Vec<_> = groups(operands[1]).slots.iter().zip(0..).collect();
            by_slot.sort();
            by_slot.into_iter().flat_map(|(_, place)| row(0, place).into_owned()).collect()
        }
        Op::Restrict(_) | Op::Merge => copy_rows(ty, operands, step),
        Op::Write => {
            let rows = step.rows(dim(operands[1].0));
            for (r, token) in rows.iter().enumerate().filter(|(_, token)| keep(ty).stores(token.position)) {
                cache(operands[0]).set(
                    token.sequence,
                    token.position,
                    rounded(ty.format, row(1, r).into_owned()).into(),
                );
            }
            return operands[0].1.clone();
        }
        Op::Recall(dim) => step.rows(*dim).iter().flat_map(|token| sparse::recall(operands[0], token, ty)).collect(),
        Op::Attend(options) => attend(&Attend { products: products(options.products), ..*options }, operands, step),
        Op::AttendSets(options) => {
            sparse::attend(&Sets { products: products(options.products), ..*options }, operands, step)
        }
        Op::Select(options) => sparse::select(options, operands, step),
    };
    // A view of an encoded weight has an encoded type, but its numbers are rounded already.
    Data::Dense(if ty.format.is_encoded() { numbers } else { rounded(ty.format, numbers) }.into())
}

fn map(function: Map, operand: impl Fn(usize) -> f64) -> f64 {
    let x = operand(0);
    match function {
        Map::Neg => -x,
        Map::Abs => x.abs(),
        Map::Sqrt => x.sqrt(),
        Map::Exp => x.exp(),
        Map::Log => x.ln(),
        Map::Sin => x.sin(),
        Map::Cos => x.cos(),
        Map::Tanh => x.tanh(),
        // The caller rounds to the format of the result's type, which is this one.
        Map::Round(_) => x,
        Map::Add => x + operand(1),
        Map::Sub => x - operand(1),
        Map::Mul => x * operand(1),
        Map::Div => x / operand(1),
        Map::Max | Map::Min if x.is_nan() || operand(1).is_nan() => f64::NAN,
        Map::Max => x.max(operand(1)),
        Map::Min => x.min(operand(1)),
        Map::AtLeast => f64::from(x >= operand(1)),
        Map::Where => operand(if x == 0.0 { 2 } else { 1 }),
        Map::Xor | Map::Rem => unreachable!("shape rules require integers here"),
    }
}

fn integer_map(function: Map, [x, y]: [i64; 2]) -> f64 {
    let result = match function {
        Map::Add => x.wrapping_add(y),
        Map::Sub => x.wrapping_sub(y),
        Map::Mul => x.wrapping_mul(y),
        Map::Xor => x ^ y,
        Map::Rem => (x.cast_unsigned() % y.cast_unsigned().max(1)).cast_signed(),
        _ => unreachable!("shape rules require real numbers here"),
    };
    f64::from_bits(result.cast_unsigned())
}

fn integer(ty: &Type, number: f64) -> i64 {
    if ty.format == Format::I64 { number.to_bits().cast_signed() } else { number as i64 }
}

/// Reduces `x` along one axis. `shape` is the operand's shape from that axis on.
fn reduce(reduction: Reduction, x: &[f64], shape: &[usize]) -> Vec<f64> {
    let inner: usize = shape[1..].iter().product();
    let mut result = vec![f64::from(reduction.identity()); x.len() / shape[0]];
    for (sums, x) in result.chunks_mut(inner).zip(x.chunks(shape[0] * inner)) {
        for terms in x.chunks(inner) {
            for (sum, &term) in sums.iter_mut().zip(terms) {
                *sum = map(reduction.map(), |operand| [*sum, term][operand]);
            }
        }
    }
    result
}

fn apply_view(view: &View, x: &[f64], from: &[usize], to: &[usize]) -> Vec<f64> {
    let mut strides: Vec<usize> = (0..from.len()).map(|axis| from[axis + 1..].iter().product()).collect();
    let mut first = 0;
    match *view {
        View::Reshape(_) => return x.to_vec(),
        View::Slice { axis, start, .. } => first = start * strides[axis],
        View::Broadcast { axis, .. } => strides.insert(axis, 0),
        View::Transpose(a, b) => strides.swap(a, b),
    }
    let mut result = Vec::with_capacity(to.iter().product());
    copy_strided(&x[first..], to, &strides, &mut result);
    result
}

fn copy_strided(x: &[f64], shape: &[usize], strides: &[usize], result: &mut Vec<f64>) {
    match shape {
        [] => result.push(x[0]),
        [len] => result.extend((0..*len).map(|i| x[i * strides[0]])),
        [len, rest @ ..] => (0..*len).for_each(|i| copy_strided(&x[i * strides[0]..], rest, &strides[1..], result)),
    }
}

pub(super) fn top_k(x: &[f64], k: usize) -> Vec<f64> {
    let key = |index: usize| if x[index].is_nan() { f64::NEG_INFINITY } else { x[index] };
    let mut order: Vec<usize> = (0..x.len()).collect();
    order.sort_by(|&a, &b| key(b).partial_cmp(&key(a)).expect("keys are not NaN"));
    order[..k].iter().map(|&index| index as f64).collect()
}

/// Multiplies each vector of `x` by the matrix of `w` that `matrix_of` gives for its number. A matrix that `w` lacks
/// counts as zeros.
fn matmul((x_ty, x): Typed, (w_ty, w): Typed, matrix_of: impl Fn(usize) -> usize) -> Vec<f64> {
    let (x, depth) = (x.numbers(), width(x_ty));
    let columns = w_ty.shape[w_ty.shape.len() - 2];
    let mut users = vec![Vec::new(); w_ty.elements() / (columns * depth)];
    for vector in 0..x.len() / depth {
        if let Some(users) = users.get_mut(matrix_of(vector)) {
            users.push(vector);
        }
    }
    // Weights are the outer loop so that each is decoded once.
    let mut result = vec![0.0; x.len() / depth * columns];
    for (matrix, vectors) in users.iter().enumerate().filter(|(_, vectors)| !vectors.is_empty()) {
        for first in (0..columns).step_by(COLUMNS_AT_ONCE) {
            let few = first..columns.min(first + COLUMNS_AT_ONCE);
            let weights: Vec<_> = few.map(|column| w.run(matrix * columns + column, depth)).collect();
            for &vector in vectors {
                for (product, weights) in result[vector * columns + first..].iter_mut().zip(&weights) {
                    *product = dot(&x[vector * depth..][..depth], weights);
                }
            }
        }
    }
    result
}

pub(super) fn dot(a: &[f64], b: &[f64]) -> f64 {
    // Independent sums let the compiler vectorise, which makes checks at real sizes bearable.
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let sums = a.iter().zip(b).fold([0.0; 8], |sums, (a, b)| std::array::from_fn(|i| sums[i] + a[i] * b[i]));
    sums.iter().sum::<f64>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f64>()
}

fn sort(choices: &[f64], count: usize) -> Sorted {
    let group = |&slot: &usize| clamp(choices[slot], count);
    let mut slots: Vec<usize> = (0..choices.len()).collect();
    slots.sort_by_key(group);
    let starts = (0..=count).map(|next| slots.partition_point(|slot| group(slot) < next)).collect();
    Sorted { starts, slots }
}

/// Copies each row of the result from whichever operand has a row for the same token.
fn copy_rows(ty: &Type, operands: &[Typed], step: &Step) -> Vec<f64> {
    let sources: Vec<_> = operands.iter().map(|&(ty, data)| (ty, data, step.rows(dim(ty)))).collect();
    let copy = |token| {
        let mut found = sources.iter().filter_map(|(ty, data, rows)| {
            rows.iter().position(|&row| row == token).map(|row| data.row(ty, row).into_owned())
        });
        found.next().expect("the operands' token dimensions cover the result's")
    };
    step.rows(dim(ty)).into_iter().flat_map(copy).collect()
}

pub(super) fn clamp(index: f64, len: usize) -> usize {
    if (0.0..len as f64).contains(&index) { index as usize } else { len - 1 }
}

pub(super) fn width(ty: &Type) -> usize {
    ty.shape[ty.shape.len() - 1]
}

pub(super) fn dim(ty: &Type) -> TokenDim {
    let Class::Rows(rows) = ty.class else { unreachable!("shape rules require rows here") };
    rows.dim
}

pub(super) fn keep(ty: &Type) -> Retention {
    ty.keep().expect("shape rules require a cache here")
}

pub(super) fn cache<'a>((_, data): Typed<'a, '_>) -> &'a Cached {
    let Data::Cache(cached) = data else { unreachable!("shape rules require a cache here") };
    cached
}

fn groups<'a>((_, data): Typed<'a, '_>) -> &'a Sorted {
    let Data::Groups(sorted) = data else { unreachable!("shape rules require groups here") };
    sorted
}
