//! Tests images in `dsc run` and in the library, and the vision tower in the other commands.

use dsc::{Conversation, Event, Image, Model, Options, Request, Thinking};
use serde_json::{Value, json};

use crate::pictures::VISION;
use crate::sandbox::{Done, SHORT, Sandbox};

const GREEDY: &str = "--no-thinking --temperature 0 --ignore-eos --max-tokens 8 --json";
const SMALL: &str = "--max-context 128 --prefill-chunk 16";

#[test]
fn chats_with_images_conform_under_any_chunking() {
    let sandbox = Sandbox::with(&[VISION]);
    sandbox.dsc("compile v41-vision --exact --max-context 256 --prefill-chunk 128 --all-logits").succeeded();
    for (chat, chunk) in (0..3).flat_map(|chat| [1, 7, 128].map(|chunk| (chat, chunk))) {
        sandbox
            .assert_sees(chat, 16, |flags| sandbox.dsc(&format!("run v41-vision.dsc --prefill-chunk {chunk} {flags}")));
    }
    sandbox.assert_conforms(VISION, 32, |flags| sandbox.dsc(&format!("run v41-vision.dsc {flags}")));
}

#[test]
fn drafting_a_bundle_and_no_fusion_change_nothing() {
    let sandbox = Sandbox::with(&[VISION]);
    for flags in ["--draft lookup", "--no-fuse"] {
        sandbox.assert_sees(2, 16, |reply| sandbox.dsc(&format!("run v41-vision --exact {SMALL} {flags} {reply}")));
    }
    sandbox.dsc(&format!("compile v41-vision --exact {SMALL} --all-logits --bundle -o whole.dsc")).succeeded();
    sandbox.remove("v41-vision/model.safetensors.index.json");
    sandbox.assert_sees(1, 16, |reply| sandbox.dsc(&format!("run whole.dsc {reply}")));
}

/// Only the last row of the prompt is an output here, so its dead rows are left out.
#[test]
fn the_flag_and_the_library_give_the_expected_reply() -> dsc::Result<()> {
    let sandbox = Sandbox::with(&[VISION]);
    let chat = sandbox.write_chat(0);
    sandbox.dsc(&format!("compile v41-vision --exact {SMALL}")).succeeded();
    sandbox.write("my photo.JPG", sandbox.read("v41-vision/plain.png"));
    let mut command = sandbox.command(&format!("run v41-vision.dsc {GREEDY}"));
    let reply = Done::of(command.args(["--prompt", "What is this?", "--image", "my photo.JPG"])).json();
    assert_eq!(reply["prompt_ids"], chat["prompt_ids"]);
    assert_eq!(reply["token_ids"], json!(chat["greedy_ids"].as_array().unwrap()[..8]));

    let mut engine = Model::open(sandbox.path("v41-vision.dsc"), Options::default())?.load()?;
    let mut conversation = Conversation::from_prompt(None, "What is this?");
    conversation.set_thinking(Thinking::Off);
    conversation.attach(Image::open(sandbox.path("my photo.JPG"))?);
    let mut request = Request { max_tokens: Some(8), ignore_eos: true, ..Request::default() };
    request.sampling.temperature = Some(0.0);
    assert_eq!(reply["text"], engine.chat(&conversation, &request)?.collect::<dsc::Result<String>>()?);

    // Ids alone would show the model a blank, so they are refused.
    let prompt = engine.encode_chat(&conversation)?;
    assert!(engine.generate(&prompt, &request).is_err());
    assert_eq!(engine.generate(&prompt, &request.with_images_of(&conversation))?.count(), 8);
    Ok(())
}

#[test]
fn the_tower_is_planned_and_can_be_left_out() {
    let sandbox = Sandbox::with(&[VISION]);
    let [with, without] = ["", "--no-vision"].map(|flag| sandbox.dsc(&format!("plan v41-vision --json {flag}")).json());
    assert!(with["vision_bytes"].as_u64() > Some(0) && without["vision_bytes"] == 0, "{with} {without}");
    assert!(with["total_bytes"].as_u64() > without["total_bytes"].as_u64());

    let (text, look) = (format!("run v41-vision {SMALL} {SHORT}"), "--prompt Hi --image v41-vision/plain.png");
    let expected = sandbox.dsc(&text).json()["token_ids"].take();
    assert_eq!(sandbox.dsc(&format!("{text} --no-vision")).json()["token_ids"], expected);
    sandbox.dsc(&format!("run v41-vision --no-vision {look}")).failed(&["plain.png", "no vision tower"]);

    sandbox.edit_tensors(VISION, |tensors| {
        tensors.retain(|name, _| !name.starts_with("vision.") && !name.starts_with("aligner."))
    });
    assert_eq!(sandbox.dsc(&text).json()["token_ids"], expected);
    sandbox.dsc(&format!("run v41-vision {look}")).failed(&["plain.png", "no vision tower"]);
    sandbox.dsc("plan v41-vision --vision").failed(&["vision tower"]);
}

#[test]
fn the_tower_is_checked_timed_and_explained() {
    let sandbox = Sandbox::with(&[VISION]);
    let names = |rows: &Value| rows.as_array().unwrap().iter().map(|row| row["kernel"].to_string()).collect::<String>();
    for numerics in ["", "--weights q4"] {
        let report = sandbox.dsc(&format!("check v41-vision {SMALL} {numerics} --json")).json();
        assert!(["patch_attention", "patch_mlp", "aligner"].iter().all(|it| names(&report["kernels"]).contains(it)));
    }
    let bench = sandbox.dsc(&format!("bench v41-vision {SMALL} --image 301x187 --profile --json")).json();
    assert_eq!([&bench["patches"], &bench["tokens"]], [126, 20]);
    assert!(names(&bench["profile"]["vision"]).contains("patch_attention"));
    sandbox.write("profile.json", bench.to_string());
    sandbox.dsc(&format!("explain v41-vision {SMALL} --profile profile.json -o report.html")).succeeded();
    assert!(String::from_utf8(sandbox.read("report.html")).unwrap().contains("patch_attention"));
}

#[test]
fn a_bad_image_is_named_with_its_fault() {
    let sandbox = Sandbox::with(&[VISION, "llama"]);
    sandbox.write("cut.png", &sandbox.read("v41-vision/large.png")[..5000]);
    sandbox.write("words.png", "not an image");
    for (model, image, fault) in [
        (VISION, "cut.png", "cannot be decoded"),
        (VISION, "words.png", "is not a PNG, JPEG, WebP or GIF file"),
        (VISION, "absent.png", "cannot be read"),
        (VISION, "https://example.com/cat.png", "none is fetched"),
        ("llama", "v41-vision/plain.png", "no vision tower"),
    ] {
        sandbox.dsc(&format!("run {model} {SMALL} --prompt Hi --image {image}")).failed(&[image, fault]);
    }
    let two = "--image v41-vision/wide.png --image v41-vision/tall.png";
    sandbox.dsc(&format!("run v41-vision --max-context 40 --prompt Hi {two}")).failed(&["the context holds 40"]);
}

#[test]
fn a_running_reply_gets_a_token_in_each_step_while_the_tower_works() -> dsc::Result<()> {
    let sandbox = Sandbox::with(&[VISION]);
    sandbox.dsc("compile v41-vision --max-context 256 --max-batch 2 --prefill-chunk 4 --draft none").succeeded();
    let mut engine = Model::open(sandbox.path("v41-vision.dsc"), Options::default())?.load()?;
    let lasting = |tokens| Request { max_tokens: Some(tokens), ignore_eos: true, ..Request::default() };
    let mut conversation = Conversation::from_prompt(None, "");
    conversation.attach(Image::open(sandbox.path("v41-vision/wide.png"))?);
    let prompt = engine.encode_chat(&conversation)?;
    let running = engine.submit(&[5], &lasting(200))?;
    let looking = engine.submit(&prompt, &lasting(1).with_images_of(&conversation))?;

    let steps = std::iter::repeat_with(|| {
        Vec::from_iter(
            engine.step().into_iter().filter(|(_, event)| matches!(event, Ok(Event::Updated(_)))).map(|(id, _)| id),
        )
    });
    let waiting = Vec::from_iter(steps.take_while(|ids| !ids.contains(&looking)));
    assert!(waiting.iter().all(|ids| ids.contains(&running)));
    // The prompt alone would take a step for each three of its tokens.
    assert!(waiting.len() > prompt.len() / 3 + 8, "{} steps", waiting.len());
    Ok(())
}
