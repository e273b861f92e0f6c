//! Builds the header of a safetensors file that is being written.

use serde_json::{Map, json};

use crate::Dtype;

/// The alignment of the data after the header: a cache line.
const ALIGNMENT: usize = 64;

/// The key of a header's metadata that holds the checksum of the tensors.
pub(crate) const CHECKSUM_KEY: &str = "dsc_checksum";

/// The list of tensors for a file's header, in the order in which their data will follow.
#[derive(Debug, Default)]
pub struct Listing {
    tensors: Map<String, serde_json::Value>,
    data_bytes: u64,
}

impl Listing {
    /// Adds a tensor, and returns where it starts, counted from the end of the header.
    ///
    /// # Panics
    /// If the type is [`Dtype::Other`].
    pub fn add(&mut self, name: &str, dtype: &Dtype, shape: &[usize]) -> u64 {
        let (start, bytes) = (self.data_bytes, dtype.bytes().expect("a known type"));
        self.data_bytes += (shape.iter().product::<usize>() * bytes) as u64;
        let record = json!({"dtype": dtype.to_string(), "shape": shape, "data_offsets": [start, self.data_bytes]});
        self.tensors.insert(name.to_owned(), record);
        start
    }

    /// The size of all tensors.
    pub fn data_bytes(&self) -> u64 {
        self.data_bytes
    }

    /// The bytes that go before the tensors: the header's length, and then its padded JSON.
    pub fn header(&self) -> Vec<u8> {
        encode(&self.tensors)
    }

    /// Like [`Self::header`], with a checksum in the metadata.
    pub fn header_with_checksum(&self, checksum: &str) -> Vec<u8> {
        let mut records = self.tensors.clone();
        records.insert("__metadata__".to_owned(), json!({CHECKSUM_KEY: checksum}));
        encode(&records)
    }
}

fn encode(records: &Map<String, serde_json::Value>) -> Vec<u8> {
    let mut json = serde_json::to_vec(records).expect("its keys are strings");
    json.resize((size_of::<u64>() + json.len()).next_multiple_of(ALIGNMENT) - size_of::<u64>(), b' ');
    [&(json.len() as u64).to_le_bytes()[..], &json].concat()
}
