//! The tensors of an export, each of which stands for one argument of its launches.

use dsc_abi::Dtype;
use dsc_abi::executable::Argument;
use dsc_checkpoint::Listing;
use serde::Serialize;
use serde_json::Value;

/// The descriptions of an export's tensors, and the bytes of those that are stored.
#[derive(Default)]
pub(super) struct Tensors {
    all: Vec<(Argument, String, Tensor)>,
    listing: Listing,
    data: Vec<u8>,
}

/// The description of a tensor in `launch.json`. A tensor that the safetensors file lacks starts as zeros.
#[derive(Default, Serialize)]
pub(super) struct Tensor {
    pub(super) holds: String,
    pub(super) dtype: String,
    pub(super) shape: Vec<usize>,
    /// The tensor that each entry points to, if this is a table of addresses.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) addresses: Vec<String>,
    /// The distance that is allowed from the stored `expected.NAME`, if this is a result.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) tolerance: Option<f64>,
}

impl Tensor {
    pub(super) fn new(holds: &str, dtype: &Dtype, shape: &[usize]) -> Self {
        Self { holds: holds.to_owned(), dtype: dtype.to_string(), shape: shape.to_vec(), ..Self::default() }
    }
}

impl Tensors {
    pub(super) fn name_of(&self, argument: Argument) -> Option<&str> {
        self.all.iter().find(|(known, ..)| *known == argument).map(|(_, name, _)| &**name)
    }

    /// Adds the tensor for `argument`, and gives its name: `stem`, with a number if that is taken.
    pub(super) fn add(&mut self, argument: Argument, stem: &str, tensor: Tensor) -> String {
        let mut names = std::iter::once(stem.to_owned()).chain((2..).map(|number| format!("{stem}_{number}")));
        let name =
            names.find(|name| self.all.iter().all(|(_, taken, _)| taken != name)).expect("there is no end of numbers");
        self.all.push((argument, name.clone(), tensor));
        name
    }

    pub(super) fn store(&mut self, name: &str, dtype: &Dtype, shape: &[usize], bytes: &[u8]) {
        self.listing.add(name, dtype, shape);
        self.data.extend(bytes);
        assert_eq!(self.listing.data_bytes(), self.data.len() as u64, "{name} has the size of its shape");
    }

    pub(super) fn descriptions(&self) -> Value {
        self.all.iter().map(|(_, name, tensor)| (name.clone(), serde_json::json!(tensor))).collect()
    }

    pub(super) fn into_safetensors(self) -> Vec<u8> {
        [self.listing.header(), self.data].concat()
    }
}
