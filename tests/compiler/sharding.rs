//! Tests what ranks hold and exchange, and what a GPU leaves to its host, at the real models' sizes.

use dsc::{Chips, Target};
use dsc_abi::Limits;
use dsc_driver::compile::{CompileOptions, plan};
use dsc_ir::{Class, Collective, Op, ParallelConfig, Program};
use dsc_passes::{Experts, Passes, Transfer, shard, undivided};

use crate::support::{DEFAULT, FAST, built_in, program};

const REFERENCE: ParallelConfig = ParallelConfig { tp: 4, dp: 2, ep: 8 };

fn exchanges(program: &Program, is_counted: fn(Collective) -> bool) -> usize {
    let insts = program.calls.iter().flat_map(|call| program.blocks[call.block.0].insts());
    insts.filter(|(_, inst)| matches!(inst.op, Op::Collective(collective) if is_counted(collective))).count()
}

#[test]
fn v41_is_cut_along_heads_widths_and_the_vocabulary_with_one_sum_a_sublayer() {
    let whole = program(&built_in("deepseek-v4.1-flash"), FAST);
    let sharded = shard(&whole, REFERENCE, false);
    let held = |name: &str| {
        let global = sharded.globals.iter().find(|it| it.weights().0.first().is_some_and(|it| it.name == name));
        global.map(|global| (global.ty.shape.clone(), global.cut)).unwrap()
    };
    assert_eq!(held("layers.3.attn.wq_b.weight"), (vec![64 / 4 * 512, 1280], Some(0)));
    assert_eq!(held("layers.3.attn.wo_b.weight"), (vec![5120, 8 / 4 * 1024], Some(1)));
    assert_eq!(held("layers.3.attn.wkv.weight"), (vec![512, 5120], None));
    assert_eq!(held("layers.3.ffn.shared_experts.w2.weight"), (vec![5120, 2304 / 4], Some(1)));
    assert_eq!(held("layers.3.ffn.experts.0.w1.weight"), (vec![384 / 8, 2304, 5120], None));
    assert_eq!([held("embed.weight"), held("head.weight")], [(); 2].map(|()| (vec![129280 / 4, 5120], Some(0))));
    // The embedding, the head and Engram's two projections have one each.
    assert_eq!(exchanges(&sharded, |it| it == Collective::AllReduce), 2 * 40 + 4);
    assert_eq!(exchanges(&sharded, |it| matches!(it, Collective::ReduceScatter(_))), 40);
    assert_eq!(sharded.to_string().parse::<Program>().unwrap(), sharded);

    assert!(undivided(&whole, REFERENCE).is_empty());
    let left = undivided(&whole, ParallelConfig { tp: 16, dp: 1, ep: 16 });
    let is_left = |name: &str| left.iter().any(|global| global.weights().0[0].name == name);
    assert!(is_left("layers.0.attn.wo_a.weight") && !is_left("head.weight"), "there are eight groups of heads");
}

#[test]
fn experts_that_are_not_shared_out_are_cut_like_any_feed_forward() {
    let sharded = shard(&program(&built_in("deepseek-v2-lite"), FAST), ParallelConfig { tp: 2, dp: 1, ep: 1 }, false);
    let stacks = sharded.globals.iter().filter(|global| global.ty.class == Class::Stack(None));
    assert_eq!(stacks.map(|it| it.cut).take(3).collect::<Vec<_>>(), [Some(1), Some(1), Some(2)]);
    assert_eq!(exchanges(&sharded, |_| true), 2 * 27 + 2);
}

#[test]
fn the_device_has_the_shared_expert_to_do_while_the_host_has_the_others() {
    let passes = Passes { experts: Experts::Host { int8_inputs: true }, ..Passes::ALL };
    let options =
        CompileOptions { target: Target::Cuda(Chips::ALL), limits: Limits { max_rows: 1, ..DEFAULT.limits }, passes };
    let planned = plan(&program(&built_in("deepseek-v2-lite"), FAST), options).unwrap();
    let decode = &planned.plans[0];
    let told = decode.transfers.iter().filter(|(_, transfer)| matches!(transfer, Transfer::Divide { .. }));
    assert_eq!(told.clone().count(), 26);
    for (routed, _) in told {
        let on_host = decode.host_launches.iter().find(|&launch| launch > routed).unwrap();
        let meanwhile: f64 =
            decode.launches[routed + 1..*on_host].iter().flatten().map(|it| it.work.weight_bytes).sum();
        assert_eq!(meanwhile, (3 * 2816 * 2048 * 2) as f64);
    }
    let fetches = decode.transfers.iter().filter(|(_, transfer)| matches!(transfer, Transfer::Fetch { .. }));
    assert_eq!(fetches.count(), 3 * 26, "the input, the choices and their weights cross once each");
}
