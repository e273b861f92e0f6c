//! The public API against checkpoint folders: the conformance cases, and edited copies of them.

use dsc_text::{Conversation, Error, GenerationConfig, ReplyStream, SamplingOptions, SamplingSettings, Tokenizer};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::folder::{Folder, assert_fails, conversation, read_json, repository};

/// Tokens of the `llama` case.
const BOS: u32 = 382;
const EOS: u32 = 383;
const HI: [u32; 2] = [39, 72];

#[test]
fn conformance_chats_are_reproduced() {
    for case in ["llama", "qwen2", "qwen3", "v2", "v2-lite", "v3-fp8", "v32", "v4"] {
        let dir = repository("tests/data").join(case);
        let chat = &read_json(&dir.join("case.json"))["chat"];
        let tokenizer = std::thread::spawn(move || Tokenizer::open(&dir)).join().unwrap().unwrap();
        let conversation = conversation(&chat["messages"]);
        assert_eq!(tokenizer.render_chat(&conversation).unwrap(), chat["text"]);
        assert_eq!(json!(tokenizer.encode_chat(&conversation).unwrap()), chat["ids"]);
    }
}

#[test]
fn plain_text_gets_exactly_one_bos() {
    let text = json!({"Sequence": {"id": "A", "type_id": 0}});
    let adds_bos = json!({"type": "Sequence", "processors": [{
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "b", "type_id": 0}}, text],
        "pair": [text],
        "special_tokens": {"b": {"id": "b", "ids": [BOS], "tokens": ["b"]}},
    }]});
    for (add_bos_token, post_processor) in [(true, &Value::Null), (false, &adds_bos), (true, &adds_bos)] {
        let folder = Folder::llama().configure("add_bos_token", json!(add_bos_token));
        let tokenizer = folder.set("tokenizer.json", "post_processor", post_processor.clone()).tokenizer();
        for text in ["Hi", "<｜begin▁of▁sentence｜>Hi"] {
            assert_eq!(tokenizer.encode_raw(text).unwrap(), [BOS, HI[0], HI[1]]);
        }
        let chat = tokenizer.encode_chat(&Conversation::from_prompt(None, "Hi")).unwrap();
        assert_eq!(chat, [BOS, 378, HI[0], HI[1], 379]);
    }
    assert_eq!(Folder::llama().configure("add_bos_token", json!(false)).tokenizer().encode_raw("Hi").unwrap(), HI);
}

#[test]
fn the_tokenizer_class_plays_no_part() {
    let expected = Folder::llama().tokenizer().encode(" two  spaces").unwrap();
    for class in ["LlamaTokenizerFast", "LlamaTokenizer", "TokenizersBackend", "NoSuchTokenizer"] {
        let tokenizer = Folder::llama().configure("tokenizer_class", json!(class)).tokenizer();
        assert_eq!(tokenizer.encode(" two  spaces").unwrap(), expected);
        assert_eq!(tokenizer.decode(&expected).unwrap(), " two  spaces");
    }
}

#[test]
fn stored_truncation_is_not_applied() {
    let truncation = json!({"direction": "Right", "max_length": 1, "strategy": "LongestFirst", "stride": 0});
    assert_eq!(Folder::llama().set("tokenizer.json", "truncation", truncation).tokenizer().encode("Hi").unwrap(), HI);
}

#[test]
fn an_added_token_is_text_even_if_its_letters_also_spell_bytes() {
    let tokenizer = Folder::llama().with_tokens(["úü".into()]).tokenizer();
    let ids = tokenizer.encode("chúü é").unwrap();
    assert!(ids.iter().any(|&id| tokenizer.bytes(id) == "úü".as_bytes()));
    assert_eq!(tokenizer.decode(&ids).unwrap(), "chúü é");
    assert_eq!(crate::tools::read(&tokenizer, &[], &ids).content, "chúü é");
}

#[test]
fn only_half_a_surrogate_pair_is_replaced() {
    for (json, expected) in [
        (r#""a\ud83d""#, "a\u{FFFD}"),
        (r#""\uDE00\ud83d\ud83d\ude00\ud83d\n""#, "\u{FFFD}\u{FFFD}😀\u{FFFD}\n"),
        (r#""\\ud83d\\\ud83d\u00e9""#, "\\ud83d\\\u{FFFD}é"),
    ] {
        let mut json = Vec::from(json);
        dsc_text::replace_lone_surrogates(&mut json);
        assert_eq!(serde_json::from_slice::<String>(&json).unwrap(), expected);
    }
}

#[test]
fn half_a_surrogate_pair_in_a_messages_file_is_a_replacement_character() {
    let folder = Folder::empty().with("chat.json", r#"[{"role": "user", "content": "Hi \ud83d"}]"#);
    let read = Conversation::from_file(&folder.path().join("chat.json")).unwrap();
    assert_eq!(read, Conversation::from_prompt(None, "Hi \u{FFFD}"));
}

#[test]
fn models_other_than_bpe_load() {
    let model = json!({"type": "WordLevel", "vocab": {"?": 0, "Hi": 1}, "unk_token": "?"});
    assert_eq!(Folder::empty().set("tokenizer.json", "model", model).tokenizer().encode_raw("Hi").unwrap(), [1]);
}

#[test]
fn templates_are_found_in_every_place() {
    let messages = json!([{"role": "developer", "content": "Hi"}]);
    let plain = conversation(&messages);
    let with_tools = conversation(&json!({"messages": messages, "tools": [{"name": "f"}]}));
    assert!(Folder::llama().tokenizer().reads_tool_calls());

    let list = json!([
        {"name": "tool_use", "template": "{{ tools | tojson }}"},
        {"name": "default", "template": "{{ messages[0].role }}\r\n{{ tools }}"},
    ]);
    let folder = Folder::llama().configure("chat_template", list);
    assert_eq!(folder.tokenizer().render_chat(&plain).unwrap(), "system\nNone");
    assert_eq!(folder.tokenizer().render_chat(&with_tools).unwrap(), r#"[{"name": "f"}]"#);
    assert!(!folder.tokenizer().reads_tool_calls());

    let folder = folder.with("chat_template.jinja", "\u{FEFF}{{ eos_token }}\r\n");
    assert_eq!(folder.tokenizer().encode_chat(&plain).unwrap(), [EOS]);

    let tokenizer = Folder::llama().configure("chat_template", Value::Null).tokenizer();
    assert!(!tokenizer.has_chat_format());
    assert_fails(tokenizer.encode_chat(&plain), "has no chat template");
}

#[test]
fn bad_tokenizers_and_prompts_are_named() {
    let impossible_merge = json!({"type": "BPE", "vocab": {"a": 0}, "merges": ["a a"]});
    for (folder, expected) in [
        (Folder::empty(), "has no tokenizer.json"),
        (Folder::llama().with("tokenizer.json", "{\"model\": {"), "tokenizer.json is not a usable tokenizer"),
        (Folder::llama().with("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
        (Folder::llama().set("tokenizer.json", "model", impossible_merge), r#"the merge of "a" and "a""#),
        (Folder::llama().with("tokenizer_config.json", "{,}"), "tokenizer_config.json is not valid JSON"),
        (Folder::llama().configure("eos_token", json!("</s>")), r#"eos_token is "</s>""#),
        (Folder::llama().configure("bos_token", Value::Null), "bos_token is missing"),
        (Folder::llama().configure("chat_template", json!([])), "chat_template is []"),
    ] {
        assert_fails(Tokenizer::open(folder.path()), expected);
    }
    let tokenizer = Folder::llama().with("chat_template.jinja", "{% if %}").tokenizer();
    assert_fails(tokenizer.encode_raw(""), "the prompt is empty");
    assert_fails(tokenizer.encode_chat(&Conversation::from_prompt(Some("Be brief."), "")), "the prompt is empty");
    assert_fails(tokenizer.encode_chat(&Conversation::from_prompt(None, "Hi")), "chat_template.jinja failed: syntax");
}

#[test]
fn end_tokens_come_from_every_file() {
    assert!(Folder::empty().generation().unwrap().end_tokens().is_empty());
    let folder = Folder::llama()
        .set("config.json", "eos_token_id", json!(7.0))
        .set("config.json", "text_config", json!({"eos_token_id": 8}))
        .set("generation_config.json", "eos_token_id", json!([9, 7]));
    assert_eq!(folder.generation().unwrap().end_tokens(), [7, 8, 9, EOS]);
    let folder = folder.configure("eos_token", Value::Null).set("special_tokens_map.json", "eos_token", json!("H"));
    assert_eq!(folder.generation().unwrap().end_tokens(), [7, 8, 9, HI[0]]);
    assert_fails(
        folder.set("config.json", "eos_token_id", json!([-1])).generation(),
        "config.json: eos_token_id is [-1]",
    );
}

#[test]
fn options_override_sampling_defaults() {
    let config = |file: &Value| Folder::empty().with("generation_config.json", file.to_string()).generation().unwrap();
    let none = SamplingOptions::default();
    let greedy = SamplingOptions { temperature: Some(0.0), ..none };
    let top_p = SamplingOptions { top_p: Some(0.5), ..none };
    let settings = |temperature, top_k, top_p| SamplingSettings { temperature, top_k, top_p, min_p: 0.0 };
    let sampled = json!({"do_sample": true, "temperature": 0.3, "top_p": 0.95, "top_k": -1});
    let unsampled = json!({"temperature": 2, "top_k": 20});
    let broken = json!({"do_sample": true, "top_p": 95, "repetition_penalty": 1.1, "num_beams": 1});
    for (file, options, expected) in [
        (&sampled, none, settings(0.3, 0, 0.95)),
        (&sampled, top_p, settings(0.3, 0, 0.5)),
        (&sampled, greedy, SamplingSettings::GREEDY),
        (&unsampled, none, SamplingSettings::GREEDY),
        (&unsampled, top_p, settings(2.0, 20, 0.5)),
        (&broken, top_p, settings(1.0, 0, 0.5)),
    ] {
        assert_eq!(config(file).sampling(&options).unwrap(), expected);
    }
    assert_fails(config(&broken).sampling(&none), "generation_config.json: top_p is 95");
    assert_fails(config(&sampled).sampling(&SamplingOptions { min_p: Some(2.0), ..greedy }), "min_p is 2");
    assert_eq!([&broken, &sampled].map(|file| config(file).repetition_penalty().unwrap()), [1.1, 1.0]);
    assert_eq!(config(&broken).unsupported_keys().count(), 0);
}

fn generation(file: Value) -> Result<GenerationConfig, Error> {
    Folder::empty().with("generation_config.json", file.to_string()).generation()
}

#[test]
fn what_is_not_implemented_is_named_if_it_is_in_force() {
    for (file, key) in [
        (json!({"num_beams": 2}), "num_beams"),
        (json!({"presence_penalty": 1.5}), "presence_penalty"),
        (json!({"max_new_tokens": 2048}), "max_new_tokens"),
        (json!({"forced_bos_token_id": 0}), "forced_bos_token_id"),
        (json!({"sequence_bias": [[[5], 1.0]]}), "sequence_bias"),
        (json!({"typical_p": 0.9, "do_sample": true}), "typical_p"),
    ] {
        assert_eq!(Vec::from_iter(generation(file).unwrap().unsupported_keys()), [key]);
    }
    let off = json!({"typical_p": 1, "num_beams": 1.0, "sequence_bias": [], "token_healing": false, "top_h": null});
    assert_eq!(generation(off).unwrap().unsupported_keys().count(), 0);
}

#[test]
fn bans_follow_the_prompt_and_the_reply() {
    const END: u32 = 9;
    // The prompt is the first two tokens.
    for (file, tokens, expected) in [
        (json!({}), &[1, 2][..], &[][..]),
        (json!({"no_repeat_ngram_size": 1}), &[1, 2, 3], &[1, 2, 3]),
        (json!({"no_repeat_ngram_size": 2}), &[1, 2, 1, 1], &[2, 1]),
        (json!({"no_repeat_ngram_size": 3}), &[1, 2, 3, 4, 2, 5, 1, 2], &[3]),
        (json!({"no_repeat_ngram_size": 3}), &[1, 1], &[]),
        (json!({"min_length": 4}), &[1, 2, 3], &[END]),
        (json!({"min_length": 3}), &[1, 2, 3], &[]),
        (json!({"min_new_tokens": 2}), &[1, 2, 3], &[END]),
        (json!({"min_new_tokens": 1, "min_length": 50}), &[1, 2, 3], &[]),
        (json!({"suppress_tokens": [4], "begin_suppress_tokens": [5]}), &[1, 2], &[4, 5]),
        (json!({"suppress_tokens": [4], "begin_suppress_tokens": [5]}), &[1, 2, 3], &[4]),
        (json!({"bad_words_ids": [[4], [END], [2, 3, 5], [2, 6], [0, 1, 2, 3, 7], []]}), &[1, 2, 3], &[4, 5]),
    ] {
        assert_eq!(generation(file.clone()).unwrap().bans().after(tokens, 2, &[END]), expected, "{file}");
    }
    assert_fails(generation(json!({"min_length": -1})), "min_length is -1");
    assert_fails(generation(json!({"bad_words_ids": [["word"]]})), "bad_words_ids is");
    assert_fails(generation(json!({"stop_strings": [""]})), "stop_strings is");
}

/// A tokenizer in the manner of Llama 2: `▁` for spaces, the first one stripped, and tokens for single bytes.
fn sentencepiece() -> Tokenizer {
    let tokens = ["▁", "▁a", "b", "<0x0A>", "<0xC3>", "<0xA9>", "<0xFF>"];
    let vocab: serde_json::Map<_, _> = tokens.iter().zip(0..).map(|(&token, id)| (token.into(), json!(id))).collect();
    let decoder = json!({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]});
    Folder::empty()
        .set("tokenizer.json", "model", json!({"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true}))
        .set("tokenizer.json", "decoder", decoder)
        .tokenizer()
}

pub(crate) fn stream(tokenizer: &Tokenizer, ids: &[u32]) -> Vec<String> {
    let mut stream = ReplyStream::new(tokenizer, &[], &[]).unwrap();
    let mut pieces: Vec<_> = ids.iter().map(|&id| stream.push(tokenizer, id).unwrap().text).collect();
    pieces.push(stream.finish(tokenizer).unwrap().text);
    pieces
}

/// Random ids are full of broken characters, special tokens and, from `ids_below`, ids past the vocabulary.
pub(crate) fn check_random_streams(tokenizer: &Tokenizer, ids_below: u32) {
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    for _ in 0..1000 {
        let ids: Vec<u32> = (0..rng.random_range(0..30)).map(|_| rng.random_range(0..ids_below)).collect();
        assert_eq!(stream(tokenizer, &ids).concat(), tokenizer.decode(&ids).unwrap(), "{ids:?}");
    }
}

#[test]
fn pieces_concatenate_to_the_full_text() {
    check_random_streams(&Folder::llama().tokenizer(), 400);
    check_random_streams(&sentencepiece(), 9);
}

#[test]
fn a_character_comes_whole_with_its_last_byte() {
    let tokenizer = Folder::llama().tokenizer();
    let mut ids = tokenizer.encode("🦀!").unwrap();
    ids.splice(2..2, [EOS, 9999]);
    assert_eq!(stream(&tokenizer, &ids), ["", "", "", "", "", "🦀", "!", ""]);
}

#[test]
fn a_stop_string_ends_the_reply_at_its_last_token() {
    let tokenizer = Folder::llama().tokenizer();
    let mut stream = ReplyStream::new(&tokenizer, &[], &["i🦀".into()]).unwrap();
    let pieces: Vec<_> =
        tokenizer.encode("Hi🦀!").unwrap().iter().map(|&id| stream.push(&tokenizer, id).unwrap()).collect();
    assert_eq!(pieces.iter().position(|piece| piece.stop.is_some()), Some(5));
    assert_eq!(
        pieces.into_iter().map(|piece| piece.text).collect::<String>() + &stream.finish(&tokenizer).unwrap().text,
        "H"
    );
}
