//! Tools for DeepSeek-V3.1 and V3.2-Exp, whose templates write calls and results, but list no tools.

use super::listing;
use crate::markup::{CALL_BEGIN, CALL_END, CALLS_BEGIN, CALLS_END, SEPARATOR};
use crate::{Conversation, Error, typed_messages};

/// Moves the tools into the system message, with an example of a call whose control tokens are real ones.
pub(crate) fn tools_in_system_message(conversation: &mut Conversation) -> Result<(), Error> {
    let tools = typed_messages::tools(conversation)?;
    conversation.tools.clear();
    if !tools.is_empty() {
        conversation.add_to_system(&format!(
            "## Tools\n\nYou can call these functions:\n{}\nTo call them, write:\n\
             {CALLS_BEGIN}{CALL_BEGIN}NAME{SEPARATOR}{{\"KEY\": \"VALUE\"}}{CALL_END}{CALLS_END}",
            listing(&tools),
        ));
    }
    Ok(())
}
