//! Lowers attention to an online softmax over the pages of one sequence.
//!
//! Keys that are activations count as a cache that ends before the first query, so that no mask hides any of them.

use dsc_abi::PAGE_POSITIONS;
use dsc_abi::cpu::MOST_JOINED_PARTS;
use dsc_ir::{Attend, Format, TokenDim, Value};

use super::{Lowered, Lowering};
use crate::kernel::{Attention, EntrySet, Field, Index, Item, Stage, StageId, Statement, Strided, Whole};

/// The work of one softmax: some queries that share their keys, and the pages of the KV cache that they attend to.
#[derive(Clone)]
struct Pass {
    queries: Strided,
    output: Strided,
    /// The group (KV head) of the caches that the queries attend to.
    group: Index,
    first_page: Index,
    page_step: usize,
    /// The head whose projections turn cached latents into keys and values, if this is MLA that is not absorbed.
    projected: Option<Index>,
}

impl Lowering<'_> {
    pub(super) fn attend(&mut self, hero: Value, options: Attend, queries: &Strided, output: &Strided) -> Lowered<()> {
        let operands = &self.function[hero].operands;
        let (heads, groups) = (self.function[operands[0]].ty.shape[0], self.function[operands[1]].ty.shape[0]);
        let (per_group, per_unit) = (heads / groups, heads / self.fused.schedule.units);
        let some = |rows: &Strided, nth: Index, len: usize| rows.map(|window| window.slice(0, nth * len, len));

        let (parts, is_projected) = (options.split.map_or(1, |split| split.parts), operands.len() > 3);
        if options.split.or(options.joined).is_some_and(|split| split.span != PAGE_POSITIONS) {
            return Err("attention is split at other than page boundaries");
        }
        if options.joined.is_some_and(|split| !(1..=MOST_JOINED_PARTS).contains(&split.parts)) {
            return Err("attention cannot join that number of parts");
        }
        // A tile may have only some of the heads that share their keys.
        let sharing = match options.split {
            _ if is_projected => 1,
            Some(_) => per_group,
            None => {
                let divides_both = |&len: &usize| [per_group, per_unit].iter().all(|all| all.is_multiple_of(len));
                (2..=per_group).rfind(divides_both).unwrap_or(1)
            }
        };
        let (first, count) = self.span(heads / sharing * parts);
        self.for_each(count, |this, local| {
            let unit = this.out.bind(first + local.clone());
            let mut pass = Pass {
                queries: some(queries, local.clone(), sharing),
                output: some(output, local.clone(), sharing),
                group: unit.clone() / (per_group / sharing),
                first_page: Index::ZERO,
                page_step: parts,
                projected: None,
            };
            if is_projected {
                pass.projected = Some(unit);
            } else if options.split.is_some() {
                (pass.group, pass.first_page) = (unit.clone() / parts, unit % parts);
                pass.queries = some(queries, pass.group.clone(), per_group);
                pass.output = output.map(|window| window.at(local));
            }
            let tile_by_tile = |this: &mut Self| this.softmax(hero, options, pass.clone());
            if is_projected {
                return tile_by_tile(this);
            }
            this.composite(count, tile_by_tile, |this| this.whole_softmax(hero, options, &pass))
        })
    }

    /// Describes the softmax of `pass` as one operation, for a back end that streams its entries.
    fn whole_softmax(&mut self, hero: Value, options: Attend, pass: &Pass) -> Lowered<Whole> {
        let (operands, [position, end]) = (&self.function[hero].operands, self.causal_range(hero));
        let round = pass.page_step * PAGE_POSITIONS;
        let (rest, skipped) = (end.clone() % round, pass.first_page.clone() * PAGE_POSITIONS);
        let count = end / round * PAGE_POSITIONS + (rest.clone() - rest.min(skipped)).min(PAGE_POSITIONS);

        let page_of = |nth: Index| nth / PAGE_POSITIONS * pass.page_step + pass.first_page.clone();
        let mut cached = |cache| {
            self.entries_by_index(|this, nth| {
                let page = this.find_page(hero, page_of(nth.clone()));
                Ok(this.page_entries(cache, page)?.row(nth % PAGE_POSITIONS).at(pass.group.clone()))
            })
        };
        let keys = cached(operands[1])?;
        let values = (operands[1] != operands[2]).then(|| cached(operands[2])).transpose()?;
        let position_of_key = page_of(keys.nth.into()) * PAGE_POSITIONS + Index::from(keys.nth) % PAGE_POSITIONS;
        Ok(Whole::Attention(Box::new(Attention {
            queries: pass.queries.clone(),
            rows: Item::Rows.into(),
            position,
            scale: options.scale,
            products: options.products,
            sets: vec![EntrySet { count: self.out.bind(count), keys, values, position: position_of_key }],
            sink: None,
            value_width: options.value_width,
            output: pass.output.clone(),
        })))
    }

    /// Emits the softmax of `pass` as a loop over pages.
    fn softmax(&mut self, hero: Value, options: Attend, pass: Pass) -> Lowered<()> {
        let (heads, key_width) = (pass.queries.first.shape[0], pass.queries.first.shape[1]);
        let queries = self.fused.schedule.rows_per_block * heads;
        let (Attend { scale, value_width, products, .. }, parts) =
            (options, options.joined.map_or(1, |split| split.parts));
        let state = self.out.stage(Stage::Softmax { queries, key_width, value_width, products, parts });

        let [position, end] = self.causal_range(hero);
        let (queries, rows) = (pass.queries.clone(), Item::Rows.into());
        self.out.push(Statement::AttendBegin { state, queries, rows, position, scale });

        self.pages(hero, state, &Pass { page_step: pass.page_step * parts, ..pass.clone() }, &end)?;
        if parts > 1 {
            let pages = (end.clone() + (PAGE_POSITIONS - 1)) / PAGE_POSITIONS;
            self.for_range((1.into(), pages.min(parts), 1), |this, first_page| {
                this.out.push(Statement::AttendNextPart { state });
                this.pages(hero, state, &Pass { first_page, page_step: parts, ..pass.clone() }, &end)
            })?;
        }
        self.out.push(Statement::AttendEnd { state, output: pass.output });
        Ok(())
    }

    fn is_cached(&self, hero: Value) -> bool {
        self.function[self.function[hero].operands[1]].ty.keep().is_some()
    }

    /// The position of the block's first query, and the end of the positions that its last one sees.
    fn causal_range(&mut self, hero: Value) -> [Index; 2] {
        if self.is_cached(hero) {
            let position = self.position(Item::FirstRow.into());
            [position.clone(), position + Item::Rows]
        } else {
            let [_, count] = self.own_tokens(Item::FirstRow.into());
            [count.clone(), count]
        }
    }

    /// Where the `nth` page of the block's sequence lies: its number in a cache, or its first row in an activation.
    fn find_page(&mut self, hero: Value, nth: Index) -> Index {
        if self.is_cached(hero) {
            return self.page(Item::FirstRow.into(), nth);
        }
        self.table(TokenDim::Tokens, Field::FirstRow, Item::FirstRow.into()).read() + nth * PAGE_POSITIONS
    }

    /// The keys or values of a page that [`Self::find_page`] has found.
    fn page_entries(&mut self, operand: Value, page: Index) -> Lowered<Strided> {
        if self.function[operand].ty.keep().is_some() {
            return self.entries(operand, page);
        }
        let all = self.memory(operand)?;
        match all.first.is_adjacent(1) {
            true => Ok(Strided { first: all.row(page), ..all }),
            false => Err("it attends to keys or values whose numbers lie apart"),
        }
    }

    /// Adds the pages of `pass` to the softmax in `state`, up to the position `end`.
    fn pages(&mut self, hero: Value, state: StageId, pass: &Pass, end: &Index) -> Lowered<()> {
        let operands = &self.function[hero].operands;
        let pages = (end.clone() + (PAGE_POSITIONS - 1)) / PAGE_POSITIONS;
        self.for_range((pass.first_page.clone(), pages, pass.page_step), |this, nth| {
            let page = this.find_page(hero, nth.clone());
            let position = nth * PAGE_POSITIONS;
            let count = this.out.bind((end.clone() - position.clone()).min(PAGE_POSITIONS));
            let mut cached =
                |cache| this.page_entries(cache, page.clone()).map(|rows| rows.map(|all| all.at(pass.group.clone())));
            let (mut keys, mut values) = (cached(operands[1])?, cached(operands[2])?);
            if let Some(head) = pass.projected.clone() {
                (keys, values) = this.project(&operands[3..], head, &keys, &values, &count)?;
            }
            this.out.push(Statement::AttendTile { state, keys, values, count, position });
            Ok(())
        })
    }

    /// Projects one head's keys and values from the MLA latents of `count` positions of a page. They never exist for
    /// more than a page at once.
    fn project(
        &mut self,
        up: &[Value],
        head: Index,
        key_rows: &Strided,
        value_rows: &Strided,
        count: &Index,
    ) -> Lowered<(Strided, Strided)> {
        let (key_up, value_up) = (self.memory(up[0])?.first.at(head.clone()), self.memory(up[1])?.first.at(head));
        let (projected, latent) = (key_up.shape[0], key_up.shape[1]);
        let shared = key_rows.first.shape[0] - latent;
        let keys = self.out.rows(PAGE_POSITIONS, Format::F32, &[projected + shared]);
        let values = self.out.rows(PAGE_POSITIONS, Format::F32, &[value_up.shape[0]]);
        let part = |rows: &Strided, start, len| rows.map(|window| window.slice(0, start, len));

        let key_latents = self.widened(&part(key_rows, 0, latent), count)?;
        let value_latents = if value_rows == key_rows {
            key_latents.clone()
        } else {
            self.widened(&part(value_rows, 0, latent), count)?
        };
        self.dot(&key_latents, &key_up, &part(&keys, 0, projected), count.clone())?;
        self.dot(&value_latents, &value_up, &values, count.clone())?;
        if shared > 0 {
            self.copy_rows(&part(&keys, projected, shared), &part(key_rows, latent, shared), count)?;
        }
        Ok((keys, values))
    }

    /// The first `count` of `rows` as f32. They are copied to a stage unless they are f32 already.
    fn widened(&mut self, rows: &Strided, count: &Index) -> Lowered<Strided> {
        if rows.first.address.format == Format::F32 {
            return Ok(rows.clone());
        }
        let wide = self.out.rows(PAGE_POSITIONS, Format::F32, &rows.first.shape);
        self.copy_rows(&wide, rows, count)?;
        Ok(wide)
    }

    fn copy_rows(&mut self, to: &Strided, from: &Strided, count: &Index) -> Lowered<()> {
        self.in_parallel(count.clone(), |this, row| {
            this.out.copy(&to.row(row.clone()), &from.row(row));
            Ok(())
        })
    }
}
