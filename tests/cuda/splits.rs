//! Tests that work gives the same bits whether or not it is split among thread blocks, at sizes that the miniatures do
//! not reach.

use std::collections::BTreeMap;
use std::sync::Arc;

use dsc_abi::Limits;
use dsc_abi::encoding::Ggml;
use dsc_driver::compile::{CompileOptions, costs, generate};
use dsc_ir::interp::{Segment, Step};
use dsc_ir::{
    Attend, BlockFloat, Code, Encoding, Format, Map, Op, Products, Program, ProgramBuilder, Reduction, Retention,
    Scale, Sets, Tensor, TokenDim, WeightRef,
};
use dsc_passes::{Passes, Switch, Switches, Target};
use dsc_runtime::Weights;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::ragged::{LIMITS, TOLERANCE, interpret, run};
use crate::simulator::{isolated, sm_90};
use crate::support::largest_difference;

const VOCABULARY: usize = 50;
const MOST_ROWS: usize = 128;
/// How many of a prompt's last positions are compared.
const COMPARED: usize = 2;

/// A way to compile a program, and the lengths of the last steps with which it then reads a prompt.
struct Variant<'a> {
    target: Target,
    without: Switches,
    last_steps: &'a [usize],
    /// Pieces of CUDA C++ that show that the code has the forms which the variant is there for.
    marks: &'a [&'a str],
}

/// Every switch that may change no bit.
fn all_neutral() -> Switches {
    Switch::all().filter(|switch| !matches!(switch, Switch::OneTerm | Switch::Latents)).collect()
}

/// A target with so few workers that tiles stay as large as those of a real prefill.
fn crowded() -> Target {
    Target { workers: 1, row_kernel_rows: 8, ..costs(sm_90()) }
}

/// The steps that read `prompt`. Those that bring its last [`COMPARED`] tokens have `last` tokens each, and ask for up
/// to `outputs` rows.
fn steps(prompt: &[u32], last: usize, outputs: usize) -> Vec<Step> {
    let (early, late) = prompt.split_at(prompt.len() - last.max(COMPARED));
    let chunks = early.chunks(MOST_ROWS).map(|tokens| (tokens, 0));
    let mut end = 0;
    let step = |(tokens, outputs): (&[u32], usize)| {
        end += tokens.len();
        Step { segments: vec![Segment { sequence: 0, start: end - tokens.len(), tokens: tokens.to_vec(), outputs }] }
    };
    chunks.chain(late.chunks(last).map(|tokens| (tokens, last.min(outputs)))).map(step).collect()
}

/// Asserts that every variant gives the interpreter's logits at the end of a prompt of each of `lens`, and that all
/// give the same bits.
fn assert_same_bits(program: &Program, lens: &[usize], outputs: usize, tolerance: f64, variants: &[Variant]) {
    let max_rows = outputs.next_multiple_of(MOST_ROWS);
    let max_context = lens.iter().max().unwrap().next_multiple_of(max_rows);
    let limits = Limits { max_context, max_rows, max_outputs: max_rows, ..LIMITS };
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let tokens: Vec<u32> = (0..max_context).map(|_| random.random_range(0..VOCABULARY as u32)).collect();

    let mut first_bits = BTreeMap::new();
    for (number, Variant { target, without, last_steps, marks }) in variants.iter().enumerate() {
        let passes = Passes { invariant: true, without: *without, ..Passes::ALL };
        let planned = dsc_passes::plan(program, target, limits, passes).unwrap();
        let text = dsc_codegen::cuda::generate(program, &planned, limits, &[90]).unwrap().text();
        let own = text.strip_prefix(dsc_codegen::cuda::PRELUDE).unwrap();
        marks.iter().for_each(|mark| assert!(own.contains(mark), "variant {number} has no `{mark}`"));

        let executable = generate(program, &planned, CompileOptions { target: sm_90(), limits, passes }).unwrap();
        let weights = Arc::new(Weights::random(&executable.weights, 0, Vec::new()).unwrap());
        for (len, last) in lens.iter().flat_map(|&len| last_steps.iter().map(move |&last| (len, last))) {
            let logits = run(executable.clone(), weights.clone(), &steps(&tokens[..len], last, outputs));
            let logits = &logits[logits.len() - COMPARED * executable.vocabulary..];
            let bits: Vec<u32> = logits.iter().map(|logit| logit.to_bits()).collect();
            let expected = first_bits.entry(len).or_insert_with(|| {
                let exact = interpret(program, &executable, &weights, &steps(&tokens[..len], COMPARED, COMPARED));
                let error = largest_difference(logits, exact.into_iter());
                assert!(error <= tolerance, "off by {error} after {len} tokens");
                bits.clone()
            });
            assert!(*expected == bits, "variant {number} differs after {len} tokens, in steps of {last}");
        }
    }
}

/// All of `results` in one row. Each is scaled to a largest magnitude of one, so that one tolerance suits all.
fn joined<'b>(results: impl IntoIterator<Item = Tensor<'b>>) -> Tensor<'b> {
    let flat = results.into_iter().map(|x| x.reshape(&[x.ty().elements()]));
    flat.map(|x| x / x.map(Map::Abs).reduce(Reduction::Max, 0)).reduce(|all, next| all.concat(0, next)).unwrap()
}

/// A program with absorbed MLA, grouped-query attention, and attention over two sliding windows.
fn attentions(products: Products) -> Program {
    let mut builder = ProgramBuilder::default();
    let results = builder.call("attend", |block| {
        let mut random = ChaCha8Rng::seed_from_u64(1);
        let mut embedded = |shape: &[usize]| {
            let numbers = (0..VOCABULARY * shape.iter().product::<usize>()).map(|_| random.random_range(-1.0..1.0));
            block.constant(numbers).reshape(&[&[VOCABULARY], shape].concat()).gather(block.tokens())
        };
        let latents = block.cache(Format::F16, 1, 576).write(embedded(&[1, 576]));
        let [keys, values] = [(); 2].map(|()| block.cache(Format::F16, 2, 32).write(embedded(&[2, 32])));
        let ring = |len| block.cache_keeping(Retention::Last(len), Format::F16, 32);
        let rings = [200, 300].map(|len| ring(len).write(embedded(&[1, 32])));
        let attend = |scale, width| Op::Attend(Attend { products, ..Attend::new(scale, width) });
        // Only the outputs' queries are computed, as the simulator would take long over those of the whole prompt.
        let own = embedded(&[]).restrict(TokenDim::Outputs);
        let queries = |shape: &[usize]| {
            let count: usize = shape.iter().product();
            (block.constant((0..count).map(|nth| (nth as f32 * 0.7).sin() * 0.5)) * own).reshape(shape)
        };
        [
            block.apply(attend(0.2, 512), &[queries(&[32, 576]), latents, latents]),
            block.apply(attend(1.0, 32), &[queries(&[6, 32]), keys, values]),
            block.apply(
                Op::AttendSets(Sets { products, ..Sets::new(1.0, 32) }),
                &[queries(&[4, 32]), rings[0], rings[1]],
            ),
        ]
    });
    let [logits] = builder.call("join", |block| [joined(results.map(|result| block.import(result)))]);
    builder.finish(logits)
}

/// Only the last position sees the last run of entries. That starts a new part in the short prompt, and adds to an old
/// one in the long prompt.
#[test]
fn attention_has_the_same_bits_however_many_blocks_share_the_cache() {
    isolated("splits::attention_has_the_same_bits_however_many_blocks_share_the_cache", || {
        let variant = |without, last_steps, marks| Variant { target: costs(sm_90()), without, last_steps, marks };
        let variants = [
            variant(Switches::NONE, &[1, 9], &["SplitGroup<32>", "SplitGroup<4>", "Flash<16, 576, 512, 2,"]),
            variant(all_neutral(), &[40], &["SplitGroup<1>"]),
        ];
        assert_same_bits(&attentions(Products::F32), &[129, 33 * 128 + 1], COMPARED, TOLERANCE, &variants);
    });
}

/// A warpgroup then has the heads of several rows, of which the first sees one entry less.
#[test]
fn so_has_attention_with_one_term() {
    isolated("splits::so_has_attention_with_one_term", || {
        let variant = |without, last_steps, marks| Variant { target: costs(sm_90()), without, last_steps, marks };
        let variants = [
            variant(Switches::NONE, &[1, 9], &["SplitGroup<32>", "LatentFlash<16, 576, 512, false,"]),
            variant(all_neutral(), &[40], &["SplitGroup<1>"]),
            Variant { target: crowded(), ..variant(Switches::NONE, &[9, 40], &["LatentFlash<16, 576, 512, true,"]) },
        ];
        // The interpreter does not round the weights of the softmax, which moves each by up to half a unit of f16.
        let tolerance = TOLERANCE + 2f64.powi(-11);
        assert_same_bits(&attentions(Products::F16), &[257], COMPARED, tolerance, &variants);
    });
}

/// The sets have three parts between them, and their scores are large enough for a later tile to make the sums fade.
#[test]
fn so_has_attention_over_encoded_latents() {
    isolated("splits::so_has_attention_over_encoded_latents", || {
        const SHAPE: [usize; 2] = [64, 512];
        let mut builder = ProgramBuilder::default();
        let [result] = builder.call("attend", |block| {
            let latent = block.weight("latents", Format::F32, &[VOCABULARY, SHAPE[1]]).gather(block.tokens());
            let ring = |len, format: BlockFloat| {
                block.cache_keeping(Retention::Last(len), format.into(), SHAPE[1]).write(latent.reshape(&[1, SHAPE[1]]))
            };
            let near = ring(10, BlockFloat::by_row(Code::E4M3, Scale::E8M0, 32));
            let far = ring(140, BlockFloat::by_row(Code::E2M1, Scale::E4M3, 16));
            let own = latent.slice(0, 0..1).reshape(&[]).restrict(TokenDim::Outputs).map(Map::Abs) + 1.0;
            let queries =
                (block.constant((0..SHAPE[0] * SHAPE[1]).map(|nth| (nth as f32 * 0.7).sin())) * own).reshape(&SHAPE);
            let options = Sets { products: Products::F16, ..Sets::new(4.0, SHAPE[1]) };
            [block.apply(Op::AttendSets(options), &[queries, near, far])]
        });
        let [logits] = builder.call("join", |block| [joined([block.import(result)])]);
        let variant = |target, last_steps, marks| Variant { target, without: Switches::NONE, last_steps, marks };
        let variants = [
            variant(costs(sm_90()), &[1], &["SplitGroup<32>", "LatentFlash<16, 512, 512, false,"]),
            variant(crowded(), &[1, 40], &["LatentFlash<64, 512, 512, true,"]),
        ];
        assert_same_bits(&builder.finish(logits), &[150], COMPARED, TOLERANCE + 2f64.powi(-11), &variants);
    });
}

#[test]
fn a_long_row_has_the_same_bits_however_many_blocks_share_it() {
    isolated("splits::a_long_row_has_the_same_bits_however_many_blocks_share_it", || {
        const WIDTH: usize = 2560;
        let mut builder = ProgramBuilder::default();
        let inputs = builder.call("embed", |block| {
            [("streams", 4 * WIDTH), ("shares", 4)].map(|(name, len)| {
                block.weight(name, Format::F32, &[VOCABULARY, len]).gather(block.tokens()).restrict(TokenDim::Outputs)
            })
        });
        let [streams] = builder.call("reshape", |block| [(block.import(inputs[0]) + 0.5).reshape(&[4, WIDTH])]);
        let results = builder.call("collapse", |block| {
            let scaled = block.import(streams) * block.import(inputs[1]).spread(WIDTH);
            let collapsed = scaled.reduce(Reduction::Sum, 0);
            [scaled, collapsed / (collapsed * collapsed).reduce(Reduction::Sum, 0)]
        });
        let [logits] = builder.call("join", |block| [joined(results.map(|result| block.import(result)))]);
        let variant = |without, last_steps, marks| Variant { target: costs(sm_90()), without, last_steps, marks };
        let variants = [
            variant(Switches::NONE, &[1, 13, 20], &["is_last_of(10)", "is_last_of(8)", "of_first(scratch)"]),
            variant(all_neutral(), &[1], &[]),
        ];
        assert_same_bits(&builder.finish(logits), &[20], 20, TOLERANCE, &variants);
    });
}

#[test]
fn sums_have_the_same_bits_whatever_the_tiles_and_the_switches() {
    isolated("splits::sums_have_the_same_bits_whatever_the_tiles_and_the_switches", || {
        const DEPTH: usize = 1280;
        let mut builder = ProgramBuilder::default();
        let results = builder.call("multiply", |block| {
            let x = block.weight("embedding", Format::F32, &[VOCABULARY, DEPTH]).gather(block.tokens());
            let (x, coded) = (x.restrict(TokenDim::Outputs), |name: &str, format: Format| {
                let name = WeightRef { name: name.into(), scales: Some(format!("{name}.scales")), slice: None };
                block.weight(name, format, &[64, DEPTH])
            });
            let (short, fp4) = (x.map(Map::Round(Format::Bf16)), BlockFloat::by_row(Code::E2M1, Scale::E8M0, 32));
            let stack = block.stack(vec!["a", "b", "c"], Format::Bf16, [16, DEPTH]);
            let positive = x.matmul(block.weight("deep", Format::F32, &[4, DEPTH])).map(Map::Abs) + 0.1;
            [
                short.matmul(block.weight("plain", Format::Bf16, &[128, DEPTH])),
                short.matmul(coded("fp4", fp4.into())),
                short.matmul(coded("q4", Format::Encoded(Encoding::Q4))),
                short.broadcast(0, 2).routed_matmul(stack, x.slice(0, 0..3).top_k(2)),
                x.slice(0, 0..1024).reshape(&[8, 128]).matmul(block.weight("heads", Format::Bf16, &[8, 64, 128])),
                x.slice(0, 0..2) / (x * x).reduce(Reduction::Sum, 0),
                positive.reshape(&[2, 2]).repeat(3, |b| {
                    let b = b / b.reduce(Reduction::Sum, 0).broadcast(0, 2);
                    b / b.reduce(Reduction::Sum, 1).broadcast(1, 2)
                }),
            ]
        });
        let [logits] = builder.call("join", |block| [joined(results.map(|result| block.import(result)))]);
        let usual = costs(sm_90());
        let variants = [
            Variant {
                target: usual.clone(),
                without: Switches::NONE,
                last_steps: &[1, 13],
                marks: &[
                    "SplitDot<",
                    "Dot<4, 256,",
                    "return t",
                    "SplitGroup<2>",
                    "across_block",
                    "from_lane",
                    "prefetch<",
                    "split_group.member",
                ],
            },
            Variant {
                target: crowded(),
                without: Switches::NONE,
                last_steps: &[40, 100],
                marks: &["Order::BySpans, true, true"],
            },
            Variant { target: usual, without: all_neutral(), last_steps: &[1], marks: &["across_strands"] },
        ];
        assert_same_bits(&builder.finish(logits), &[100], 100, TOLERANCE, &variants);
    });
}

/// The last step has more rows than one batch of `wgmma`, and fewer than its tile. A row of Q6_K or Q5_0 starts at no
/// multiple of 16 bytes.
#[test]
fn so_have_those_of_tall_tiles_and_of_blocks_with_their_scales_inside() {
    isolated("splits::so_have_those_of_tall_tiles_and_of_blocks_with_their_scales_inside", || {
        const DEPTH: usize = 256;
        let mut builder = ProgramBuilder::default();
        let results = builder.call("multiply", |block| {
            let x = block.weight("embedding", Format::F32, &[VOCABULARY, DEPTH]).gather(block.tokens());
            let x = x.restrict(TokenDim::Outputs);
            let short = x.map(Map::Round(Format::Bf16));
            let [gate, up] = ["gate", "up"].map(|name| short.matmul(block.weight(name, Format::Bf16, &[128, DEPTH])));
            let [q2_k, q4_k, q6_k, q5_0] = [Ggml::Q2K, Ggml::Q4K, Ggml::Q6K, Ggml::Q5_0].map(|encoding| {
                short.matmul(block.weight(encoding.label(), Format::Encoded(Encoding::Ggml(encoding)), &[24, DEPTH]))
            });
            let heads = x.reshape(&[2, 128]).matmul(block.weight("heads", Format::Bf16, &[2, 128, 128]));
            [gate * up, heads, q2_k, q4_k, q6_k, q5_0]
        });
        let [logits] = builder.call("join", |block| [joined(results.map(|result| block.import(result)))]);
        let variant = |target, last_steps, marks| Variant { target, without: Switches::NONE, last_steps, marks };
        let tall = ["Plain<bf16>, 256, 256, 64, 1,", "Plain<float>, 64, 128, 64, 3,", "(float*)(shared + 0)"];
        let variants =
            [variant(costs(sm_90()), &[1, 13], &["SplitDot<", "BlockCodes<"]), variant(crowded(), &[170], &tall)];
        assert_same_bits(&builder.finish(logits), &[170], 170, TOLERANCE, &variants);
    });
}
