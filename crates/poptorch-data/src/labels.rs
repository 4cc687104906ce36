//! Targets, which may have been text.

use poptorch_tensor::Tensor;

/// The targets of a table's or a folder's rows.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Labels {
    /// Numbers as they were written, or else each row's position among the `classes`.
    pub values: Tensor,
    /// The names, if the labels were text. They are sorted by code point, as torchvision and scikit-learn sort them.
    pub classes: Option<Vec<String>>,
}

impl Labels {
    /// Numbers the rows by their classes' positions in `known`. `None` if one is not there, or they are no classes.
    pub fn numbered_as(&self, known: &[String]) -> Option<Self> {
        let position = |class: &String| Some(known.iter().position(|name| name == class)? as i64);
        let numbers = self.classes.as_ref()?.iter().map(position).collect::<Option<Vec<_>>>()?;
        let mut values = self.values.clone();
        values.values_mut::<i64>().ok()?.iter_mut().for_each(|value| *value = numbers[*value as usize]);
        Some(Self { values, classes: Some(known.into()) })
    }
}
