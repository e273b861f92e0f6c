//! Tests that wrong guesses do not change the logits of plain decoding, on the CPU.

use dsc::Target;

use crate::rollback::assert_rollback_changes_nothing;

/// The replies cross two page ends, and many windows and compressed entries, in every phase of the script.
#[test]
fn in_every_family() {
    for case in
        ["llama", "qwen2", "qwen3", "granite-moe", "v2", "v2-lite", "v3-fp8", "v32", "v4", "v41-text", "v41-engram"]
    {
        assert_rollback_changes_nothing(case, Target::Cpu, [3, 140], &[0, 1, 2, 3, 4]);
    }
}
