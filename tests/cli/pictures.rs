//! Helpers that compare a run of the binary with the expected chats of the miniature vision model.

use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::cases::assert_close;
use crate::sandbox::{Done, Sandbox};

pub(crate) const VISION: &str = "v41-vision";

impl Sandbox {
    /// Writes the messages of a chat to `chat.json` in the case's folder, and gives the chat.
    pub(crate) fn write_chat(&self, number: usize) -> Value {
        let mut case: Value = serde_json::from_slice(&self.read(&format!("{VISION}/case.json"))).unwrap();
        self.write(&format!("{VISION}/chat.json"), case["chats"][number]["messages"].to_string());
        case["chats"][number].take()
    }

    /// Asserts that `run` gives the expected logits and reply of a chat. It is passed the flags that ask for those
    /// logits, and for so many `tokens`.
    #[track_caller]
    pub(crate) fn assert_sees(&self, number: usize, tokens: usize, run: impl FnOnce(&str) -> Done) {
        let (chat, greedy) = (self.write_chat(number), "--no-thinking --temperature 0 --ignore-eos --json");
        let flags =
            format!("--messages {VISION}/chat.json {greedy} --max-tokens {tokens} --logits-out out.safetensors");
        let (reply, file) = (run(&flags).json(), self.read(&format!("{VISION}/expected.safetensors")));
        let expected = SafeTensors::deserialize(&file).unwrap().tensor(&format!("chat.{number}.logits")).unwrap();
        assert_eq!(reply["prompt_ids"], chat["prompt_ids"], "chat {number}");
        let expected = dsc_ir::Format::F32.decode(expected.data());
        assert_close(&self.logits("out.safetensors"), &expected, 0.001, &format!("chat {number}"));
        assert_eq!(reply["token_ids"], json!(chat["greedy_ids"].as_array().unwrap()[..tokens]), "chat {number}");
    }
}
