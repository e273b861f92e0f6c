//! The shape rules of the operations on KV caches.

use dsc_abi::cpu::int16;

use super::{Checked, dim, require};
use crate::{Attend, Cache, Class, Format, Products, Retention, Select, Sets, TokenDim, Type};

pub(super) fn well_formed(ty: &Type, keep: Retention) -> Checked<()> {
    require(ty.shape.len() == 2 && ty.format != Format::I32, "a cache holds [groups, width], and no i32")?;
    let is_empty = matches!(keep, Retention::Every(0) | Retention::Last(0) | Retention::Handover(Some(0)));
    require(!is_empty, "a cache keeps something")?;
    require(
        !ty.format.is_encoded() || ty.format.block_float().is_some_and(|format| format.rows == 1),
        "an encoded cache has block floats, row by row",
    )?;
    require(ty.shape[0] == 1 || (keep == Retention::ALL && ty.format.is_real()), "such a cache has one group")
}

pub(super) fn write(cache: &Type, x: &Type) -> Checked<Type> {
    let (keep, written) = (cache.keep().ok_or("needs a cache")?, dim(x)?);
    require(x.shape == cache.shape, "needs rows of the cache's shape")?;
    let fits = if cache.format.is_integer() { x.format == cache.format } else { x.format.is_real() };
    require(fits, "needs numbers of the cache's kind")?;
    let may_skip = keep.window().is_some() && matches!(written, TokenDim::Outputs | TokenDim::Reach(_));
    require(written == TokenDim::Tokens || may_skip, "every token writes, unless a ring has no use for it")?;
    Ok(Type { class: Class::Cache(Cache { keep, written }), ..cache.clone() })
}

pub(super) fn recall(dim: TokenDim, ring: &Type) -> Checked<Type> {
    match ring.keep().and_then(Retention::window) {
        Some(window) if !ring.format.is_encoded() => {
            Ok(Type::over(dim, ring.format.widened(), &[window, ring.shape[1]]))
        }
        _ => Err("needs a ring that is not encoded"),
    }
}

pub(super) fn attend(options: &Attend, queries: &Type, keys: &Type, values: &Type, up: &[&Type]) -> Checked<Type> {
    let is_cached = |cache: &Type| cache.keep() == Some(Retention::ALL) && cache.format.is_real();
    let is_fresh = |x: &Type| x.rows() == Some(TokenDim::Tokens.into()) && x.format.is_real() && x.shape.len() == 2;
    if [queries, keys, values].into_iter().all(is_fresh) {
        require(up.is_empty() && options.split.or(options.joined).is_none(), "only a cache is projected or split")?;
    } else {
        require(is_cached(keys) && is_cached(values), "keys and values are real numbers for every position or token")?;
    }
    require(keys.shape[0] == values.shape[0] && keys.format == values.format, "the caches must agree")?;
    let (groups, key_row, value_row) = (keys.shape[0], keys.shape[1], values.shape[1]);
    let &[heads, width] = &queries.shape[..] else { return Err("queries are [heads, width]") };
    require(queries.format.is_real() && heads % groups == 0, "each group has as many heads of real queries")?;
    match up {
        [] => require(width == key_row && options.value_width <= value_row, "the widths must fit the caches")?,
        [key_up, value_up] => {
            require(up.iter().all(|ty| ty.class == Class::Fixed && !ty.format.is_integer()), "projections are fixed")?;
            let &[key_heads, n, latent] = &key_up.shape[..] else { return Err("key_up is [heads, n, r]") };
            require(latent <= key_row.min(value_row), "the latent must fit the caches")?;
            require(key_heads == heads && width == n + key_row - latent, "key_up must fit the queries")?;
            require(value_up.shape == [heads, options.value_width, latent], "value_up is [heads, value_width, r]")?;
            require(options.split.or(options.joined).is_none(), "projected attention cannot be split")?;
        }
        _ => return Err("wrong number of operands"),
    }
    fits(options.products, width.max(key_row).max(options.value_width))?;
    require(options.split.and(options.joined).is_none(), "parts are either given apart or joined")?;
    let shape = match options.split {
        None => vec![heads, options.value_width],
        Some(split) => {
            require(split.span > 0, "a split needs a span")?;
            vec![groups.saturating_mul(split.parts), heads / groups, options.value_width + 1]
        }
    };
    Ok(Type::over(dim(queries)?, Format::F32, &shape))
}

pub(super) fn attend_sets(options: &Sets, operands: &[&Type]) -> Checked<Type> {
    let (queries, sink, sets) = (operands[0], Sets::sink(operands), Sets::among(operands));
    let (heads, width) = query_shape(queries)?;
    let understood = 1 + sink.iter().len() + sets.iter().map(|set| 1 + set.selection.iter().len()).sum::<usize>();
    require(understood == operands.len() && !sets.is_empty(), "needs queries, perhaps a sink, and sets")?;
    let is_sink = |ty: &Type| ty.format.is_real() && ty.shape == [heads];
    require(sink.is_none_or(|sink| is_sink(operands[sink])), "the sink is a real number for each head")?;
    for set in sets {
        keys(operands[set.cache], width)?;
        set.selection.map(|selection| indices(operands[selection], queries)).transpose()?;
    }
    require(options.value_width <= width, "the values must fit the caches")?;
    fits(options.products, width)?;
    Ok(Type::over(dim(queries)?, Format::F32, &[heads, options.value_width]))
}

pub(super) fn select(options: &Select, [queries, weights, cache]: [&Type; 3], pool: &[&Type]) -> Checked<Type> {
    let (heads, width) = query_shape(queries)?;
    let has_weights = weights.class == queries.class && weights.format.is_real() && weights.shape == [heads];
    require(has_weights, "each head has a real weight")?;
    require(matches!(keys(cache, width)?, Retention::Every(_)), "a ring's entries have no lasting numbers")?;
    match (options.within.map_or(0, |within| within.older), pool) {
        (0, []) => {}
        (older, [blocks]) => require(indices(blocks, queries)? == older, "needs the pool's older blocks")?,
        _ => return Err("wrong number of operands"),
    }
    let is_ample =
        options.within.is_none_or(|pool| pool.size > 0 && pool.older.saturating_mul(pool.size) >= options.k.max(1) - 1);
    require(options.k > 0 && is_ample, "a full pool must hold k entries")?;
    let can_pick = options.picks.is_none_or(|pool| pool.older > 0 && pool.size > 0 && options.within.is_none());
    require(can_pick, "picks at least one older block, from all entries")?;
    Ok(Type::over(dim(queries)?, Format::I32, &[options.k + options.picks.map_or(0, |pool| pool.older)]))
}

fn query_shape(queries: &Type) -> Checked<(usize, usize)> {
    match queries.shape[..] {
        [heads, width] if queries.format.is_real() => Ok((heads, width)),
        _ => Err("queries are real [heads, width]"),
    }
}

fn keys(cache: &Type, width: usize) -> Checked<Retention> {
    let fits = cache.shape == [1, width] && !cache.format.is_integer();
    cache.keep().filter(|_| fits).ok_or("needs a cache of one real key, as wide as a query")
}

/// Checks that `list` holds i32 indices for each row of `queries`, and returns its length.
fn indices(list: &Type, queries: &Type) -> Checked<usize> {
    match list.shape[..] {
        [len] if list.format == Format::I32 && list.class == queries.class => Ok(len),
        _ => Err("needs a list of integers for each row"),
    }
}

fn fits(products: Products, width: usize) -> Checked<()> {
    require(products != Products::Int16 || width <= int16::MOST_WIDTH, "keys or values are too wide for int16")
}
