//! Names and describes the parameters of a routine, so that generated code can be read.

use dsc_ir::Value;

use crate::kernel::{Field, Label, Param};

/// The label of each of `params`. A name ends with the parameter's number, which keeps it apart from all others in
/// generated code.
pub(super) fn of(fused: &dsc_passes::Kernel, params: &[Param]) -> Vec<Label> {
    let (ty, inputs) = (|value: Value| fused.body[value].ty.to_string(), fused.body.params());
    let label = |(number, param): (usize, &Param)| {
        let (name, holds) = match *param {
            Param::Input(index) => (fused.params[index].clone(), ty(inputs[index])),
            Param::Scales(index) => {
                (format!("{}_scales", fused.params[index]), format!("the scales of {}", ty(inputs[index])))
            }
            Param::Output(index) => {
                (format!("out_{}", fused.params[inputs.len() + index]), ty(fused.body.results[index]))
            }
            Param::Pages => ("pages".to_owned(), "the page table".to_owned()),
            Param::Table(dim, field) => (word(field).to_owned(), format!("i32 {dim}[]")),
        };
        Label { name: format!("{name}_{number}"), holds }
    };
    params.iter().enumerate().map(label).collect()
}

fn word(field: Field) -> &'static str {
    match field {
        Field::Token => "tokens",
        Field::Position => "positions",
        Field::LastPosition => "last_positions",
        Field::FirstRow => "first_rows",
        Field::Length => "lengths",
        Field::FirstPage => "first_pages",
        Field::Slot => "slots",
        Field::RowIn(_) => "rows",
    }
}
