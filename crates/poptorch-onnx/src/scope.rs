//! The names that graphs and their subgraphs define and read.

use std::collections::HashSet;

use crate::proto::{GraphProto, NodeProto};

impl NodeProto {
    /// The graphs among its attributes.
    pub(crate) fn subgraphs(&self) -> impl Iterator<Item = &GraphProto> {
        self.attribute.iter().filter_map(|attribute| attribute.g.as_deref())
    }

    pub(crate) fn subgraphs_mut(&mut self) -> impl Iterator<Item = &mut GraphProto> {
        self.attribute.iter_mut().filter_map(|attribute| attribute.g.as_deref_mut())
    }

    /// Its operands, then what its subgraphs capture.
    pub(crate) fn reads(&self) -> impl Iterator<Item = &str> {
        let operands = self.input.iter().map(String::as_str).filter(|name| !name.is_empty());
        operands.chain(self.subgraphs().flat_map(GraphProto::captures))
    }

    /// Changes every name of a value, in its subgraphs too.
    pub(crate) fn rename(&mut self, rename: &mut dyn FnMut(&mut String)) {
        self.input.iter_mut().chain(&mut self.output).filter(|name| !name.is_empty()).for_each(&mut *rename);
        self.subgraphs_mut().for_each(|graph| graph.rename(rename));
    }
}

impl GraphProto {
    /// The values of the graphs around it that it reads, each once.
    pub(crate) fn captures(&self) -> Vec<&str> {
        let mut seen: HashSet<_> = self.defines().collect();
        self.reads().filter(|name| seen.insert(name)).collect()
    }

    /// Its inputs, its initializers and its nodes' outputs.
    pub(crate) fn defines(&self) -> impl Iterator<Item = &str> {
        let given = self.input.iter().map(|input| input.name()).chain(self.initializer.iter().map(|at| at.name()));
        given.chain(self.node.iter().flat_map(|node| &node.output).map(String::as_str))
    }

    /// Visits itself, and then the graphs inside it at any depth.
    pub(crate) fn visit_graphs(&mut self, visit: &mut dyn FnMut(&mut Self)) {
        visit(self);
        self.node.iter_mut().flat_map(|node| node.subgraphs_mut()).for_each(|graph| graph.visit_graphs(visit));
    }

    /// Changes every name of a value, in its subgraphs too.
    pub(crate) fn rename(&mut self, rename: &mut dyn FnMut(&mut String)) {
        let declared = self.input.iter_mut().chain(&mut self.output).chain(&mut self.value_info);
        declared.filter_map(|value| value.name.as_mut()).for_each(&mut *rename);
        self.initializer.iter_mut().filter_map(|tensor| tensor.name.as_mut()).for_each(&mut *rename);
        self.node.iter_mut().for_each(|node| node.rename(rename));
    }
}

/// The names of all of a model's values, so that new ones can differ from them.
#[derive(Default)]
pub(crate) struct Names {
    taken: HashSet<String>,
    /// Those that several graphs define, each for itself.
    pub(crate) repeated: HashSet<String>,
    numbered: usize,
}

impl Names {
    pub(crate) fn of(graph: &mut GraphProto) -> Self {
        let mut names = Self::default();
        graph.visit_graphs(&mut |graph| {
            let own: HashSet<_> = graph.defines().collect();
            names.repeated.extend(own.into_iter().filter(|&name| !names.taken.insert(name.into())).map(String::from));
        });
        names
    }

    /// `wanted`, numbered if it is taken.
    pub(crate) fn claim(&mut self, wanted: &str) -> String {
        let mut name = wanted.to_owned();
        while !self.taken.insert(name.clone()) {
            self.numbered += 1;
            name = format!("{wanted}.{}", self.numbered);
        }
        name
    }
}
