//! What the text model does differently at the positions of an image, which it knows by ids past its vocabulary.

use dsc_ir::{Block, Format, Input, Map, Slot, Tensor, VisionTower};

use crate::blocks::{Router, Routing, Scope};

/// The sizes with which a model that has a vision tower tells an image's positions from text.
#[derive(Clone, Copy)]
pub(super) struct Spans {
    pub(super) tower: VisionTower,
    pub(super) vocab: usize,
}

impl Spans {
    /// The embedding of each position: that of an image's cell or marker, or else `text`, the token's own.
    pub(super) fn merge<'b>(self, root: &Scope<'_, 'b>, text: Tensor<'b>) -> Tensor<'b> {
        let marker = |name| root.tensor(name, &[self.tower.width]);
        let rising = [
            (Slot::Cell, root.block().input(self.tower, Input::Embeddings)),
            (Slot::Start, marker("image_start")),
            (Slot::Newline, marker("image_newline")),
            (Slot::End, marker("image_end")),
        ];
        rising.into_iter().fold(text, |lower, (slot, own)| self.at_least(slot, own, lower))
    }

    /// Routes the token `h`. Image positions choose their experts with a bias of their own.
    pub(super) fn route<'b>(self, router: &Router, scope: &Scope<'_, 'b>, h: Tensor<'b>) -> Routing<'b> {
        let affinity = router.affinity(scope, h);
        let [image, text] = ["bias_vl", "bias"].map(|name| scope.tensor_in(Format::F32, name, &[router.experts]));
        router.weigh(affinity, (affinity + self.choose(image, text)).top_k(router.chosen))
    }

    /// Takes `image` at the positions of a span, and `text` elsewhere.
    pub(super) fn choose<'b>(self, image: Tensor<'b>, text: Tensor<'b>) -> Tensor<'b> {
        self.at_least(Slot::Cell, image, text)
    }

    /// The integer 0 at the positions of a span, and 1 elsewhere.
    pub(super) fn is_text<'b>(self, block: &'b Block<'b>) -> Tensor<'b> {
        let (tokens, vocab) = (block.tokens(), block.integers(&[self.vocab as i64]).reshape(&[]));
        // The index is 0 for text, and otherwise so large that it means the last entry.
        block.integers(&[1, 0]).gather(tokens - tokens.zip(Map::Rem, vocab))
    }

    /// Takes `upper` where the token id is at least that of `slot`, and `lower` elsewhere.
    fn at_least<'b>(self, slot: Slot, upper: Tensor<'b>, lower: Tensor<'b>) -> Tensor<'b> {
        let block = upper.block();
        let (ids, least) = (block.tokens().map(Map::Round(Format::F32)), block.scalar(slot.token(self.vocab) as f32));
        block.map(Map::Where, &[ids.zip(Map::AtLeast, least), upper, lower])
    }
}
