//! The constants of Engram's hashes, against those of the reference.

use dsc_models::families::deepseek_v41::{EngramConfig, EngramTable};
use serde_json::json;

use super::*;

fn engram(lines: &str) -> EngramConfig {
    v41(&overridden("v41-engram", lines).unwrap()).engram.clone().unwrap()
}

#[test]
fn the_conformance_case_has_its_constants() {
    let expected = &read_json(&repository().join("tests/data/v41-engram/case.json"))["engram"];
    let engram = engram("");
    assert_eq!((engram.longest, engram.heads, engram.head_dim), (4, 2, 64));
    assert_eq!((engram.folded_vocab, engram.pad_token), (289, 2));
    assert_eq!(engram.tables.iter().map(|table| (table.layer, table.rows)).collect::<Vec<_>>(), [(1, 304), (2, 462)]);
    for (index, table) in engram.tables.iter().enumerate() {
        assert_eq!(json!(table.multipliers), expected["multipliers"][index]);
        assert_eq!(json!(table.primes), expected["primes"][index]);
    }
    assert_eq!(engram.tables[0].offsets, [0, 41, 84, 131, 184, 243]);
}

#[test]
#[ignore = "needs DSC_TEST_PUBLIC"]
fn public_constants_equal_those_of_the_built_in_definition() {
    let expected = public("deepseek-v41/engram_constants.json");
    let engram = v41(&built_in("deepseek-v4.1-flash")).engram.clone().unwrap();
    let tables = engram.tables.iter().map(|EngramTable { layer, multipliers, primes, offsets, .. }| {
        json!({"layer": layer, "multipliers": multipliers, "primes": primes, "offsets": offsets})
    });
    assert_eq!(tables.collect::<Value>(), expected["layers"]);
    assert_eq!(engram.folded_vocab, expected["compressed_vocab_size"]);
}

#[test]
fn primes_follow_the_list_and_multipliers_the_layer() {
    let (plain, swapped) = (engram("").tables, engram("engram_layer_ids = [2, 1]").tables);
    assert_eq!((swapped[0].layer, swapped[1].layer), (1, 2));
    assert_eq!((&swapped[0].primes, &swapped[0].multipliers), (&plain[1].primes, &plain[0].multipliers));

    let cut = overridden("v41-engram", "engram_layer_ids = [2, 1]\nnum_hidden_layers = 2").unwrap();
    for config in [Config::from_canonical(&cut.canonical()).unwrap(), cut] {
        assert_eq!(v41(&config).engram.as_ref().unwrap().tables, swapped[..1]);
    }
}

#[test]
fn tables_can_be_resized_or_removed() {
    for counts in ["[41, 156]", "'none'"] {
        let tables = engram(&format!("engram_vocab_size = 1\nengram_num_embeddings = {counts}")).tables;
        assert_eq!((&tables[0].primes[..], tables[1].rows), (&[2, 3, 5, 7, 11, 13][..], 156));
    }
    for lines in ["engram_layer_ids = []", "engram_layer_ids = 'none'", "num_hidden_layers = 1"] {
        assert_eq!(v41(&overridden("v41-engram", lines).unwrap()).engram, None);
    }
}

#[test]
fn no_product_overflows_at_the_limits() {
    for folded in [1, 2, 3, 1 << 22] {
        let engram = engram(&format!(
            "engram_compressed_vocab_size = {folded}\nengram_max_ngram_size = 16\nengram_n_heads = 64\n\
             engram_layer_ids = [0, 5]\nengram_vocab_size = 2_000_000\nengram_num_embeddings = 'none'"
        ));
        for table in engram.tables {
            assert_eq!((table.multipliers.len(), table.primes.len()), (16, 960));
            let fits = |multiplier: &i64| multiplier % 2 == 1 && multiplier.checked_mul(folded).is_some();
            assert!(table.multipliers.iter().all(fits), "{:?}", table.multipliers);
        }
    }
}

#[test]
fn refusals_say_what_would_do() {
    let crowded = format!(
        "num_hidden_layers = 65\ncompress_ratios = {:?}\ncandidate_source_layer_id = -1\n\
         kv_source_layer_ids = []\nindex_source_layer_ids = []\n\
         engram_layer_ids = {:?}",
        [0; 65],
        Vec::from_iter(0..65)
    );
    for (lines, expected) in [
        ("engram_vocab_size = 1", "`engram_num_embeddings` is [304,462], but must be [41, 156]"),
        ("engram_num_embeddings = [304]", "model.toml:2: `engram_num_embeddings` is [304], but must be [304, 462]"),
        ("engram_vocab_size = 400_000_000", "must be smaller: layer 1's table would have 2400000"),
        ("engram_vocab_size = 1e18", "from 1 to 2147483647"),
        ("engram_max_ngram_size = 1", "from 2 to 16"),
        ("engram_n_heads = 100_000", "from 1 to 64"),
        ("engram_layer_ids = [1, 1]", "names no layer twice"),
        ("engram_pad_token_id = 352", "less than `vocab_size` (352)"),
        (&crowded, "at most 64 layers"),
    ] {
        assert_says(overridden("v41-engram", lines).unwrap_err(), expected);
    }
}
