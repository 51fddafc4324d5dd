//! Finds the crate's declarations by reading its sources, so that none can escape the comparison.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use proc_macro2::TokenTree;
use syn::visit::{self, Visit};
use syn::{Attribute, Expr, ExprLit, Lit};

use crate::Findings;

/// The types that describe layouts, rather than being ones, and the header of a capture file's record.
const NOT_LAYOUTS: &[&str] = &[
    "Description",
    "Field",
    "ValueSet",
    "Value",
    "CommandDescription",
    "RegisterDescription",
    "NonZeroFields",
    "RecordHeader",
];

/// A field's name, lowest bit and width.
type BitRange<'a> = (&'a str, u32, u32);

/// The words that the table has no structure for, as the source that each one names builds them.
const BITFIELDS: &[(&str, &[BitRange])] = &[
    ("CompletionArm", &[("consumer_index", 0, 24), ("solicited_only", 24, 1), ("sequence", 28, 2)]),
    ("EventDoorbell", &[("consumer_index", 0, 24), ("queue", 24, 8)]),
];

/// What a search of the sources found.
#[derive(Default)]
pub(crate) struct Search {
    pub(crate) findings: Findings,
    pub(crate) layouts: BTreeSet<String>,
    pub(crate) value_sets: BTreeSet<String>,
    pub(crate) commands: BTreeSet<String>,
}

impl Search {
    pub(crate) fn of_crate() -> Self {
        let mut search = Self::default();
        search.directory(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
        search
    }

    fn directory(&mut self, directory: &Path) {
        let paths: BTreeSet<_> =
            fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect();
        for path in paths {
            if path.is_dir() {
                self.directory(&path);
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                self.text(&fs::read_to_string(path).unwrap());
            }
        }
    }

    pub(crate) fn text(&mut self, source: &str) {
        self.visit_file(&syn::parse_file(source).unwrap());
    }

    fn bitfield(&mut self, item: &syn::ItemStruct, attribute: &Attribute) {
        let name = &item.ident.to_string();
        let mut next = 0;
        let mut declared = Vec::new();
        for field in &item.fields {
            let width = find(&field.attrs, "bits").and_then(first_number).unwrap_or(0);
            declared.push((field.ident.as_ref().unwrap().to_string(), next, width));
            next += width;
        }
        declared.retain(|field| !field.0.starts_with('_'));
        let declared: Vec<_> = declared.iter().map(|(name, low, width)| (&**name, *low, *width)).collect();
        let reversed = attribute.meta.require_list().unwrap().tokens.to_string().contains("Msb");

        match BITFIELDS.iter().find(|known| known.0 == name) {
            None => self.findings.fault(name, "is a bitfield that `BITFIELDS` lacks"),
            Some(known) if known.1 != declared || reversed => {
                self.findings.fault(name, format!("has the fields {declared:?}, not {:?}", known.1));
            }
            Some(_) => {
                let source = item.attrs.iter().find_map(source_line);
                for (field, ..) in declared {
                    self.findings.outside_table(&format!("{name}.{field}"), source.as_deref());
                }
            }
        }
    }

    fn undescribed(&mut self, name: &syn::Ident) {
        if !NOT_LAYOUTS.iter().any(|known| name == known) {
            self.findings.fault(&name.to_string(), "is declared outside `layouts!` and `values!`");
        }
    }
}

impl Visit<'_> for Search {
    fn visit_item(&mut self, item: &syn::Item) {
        match item {
            syn::Item::Struct(item) => match find(&item.attrs, "bitfield") {
                Some(attribute) => self.bitfield(item, attribute),
                None => self.undescribed(&item.ident),
            },
            syn::Item::Enum(item) => self.undescribed(&item.ident),
            syn::Item::Union(item) => self.undescribed(&item.ident),
            syn::Item::Macro(item) => self.declaration(item),
            _ => visit::visit_item(self, item),
        }
    }
}

impl Search {
    fn declaration(&mut self, item: &syn::ItemMacro) {
        let name = item.mac.path.segments.last().unwrap().ident.to_string();
        let words: Vec<_> = item.mac.tokens.clone().into_iter().map(|token| token.to_string()).collect();
        let after = |word| words.windows(2).filter(move |pair| pair[0] == word).map(|pair| pair[1].clone());
        let (found, names): (_, Vec<_>) = match &*name {
            "layouts" => (&mut self.layouts, after("struct").collect()),
            "values" => (&mut self.value_sets, after("struct").collect()),
            "commands" => {
                let inputs = words.windows(3).filter(|run| run[1] == "=" && run[2] == ">");
                (&mut self.commands, inputs.map(|run| run[0].clone()).collect())
            }
            "macro_rules" | "registers" | "scalars" => return,
            _ => return self.findings.fault(&name, "is a macro whose declarations this check cannot read"),
        };
        for name in names {
            if !found.insert(name.clone()) {
                self.findings.fault(&name, "is declared twice, so one could hide the other");
            }
        }
    }
}

fn find<'a>(attributes: &'a [Attribute], name: &str) -> Option<&'a Attribute> {
    attributes.iter().find(|attribute| attribute.path().segments.last().unwrap().ident == name)
}

fn first_number(attribute: &Attribute) -> Option<u32> {
    match attribute.meta.require_list().ok()?.tokens.clone().into_iter().next()? {
        TokenTree::Literal(number) => number.to_string().parse().ok(),
        _ => None,
    }
}

fn source_line(attribute: &Attribute) -> Option<String> {
    let Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) = &attribute.meta.require_name_value().ok()?.value
    else {
        return None;
    };
    Some(text.value().strip_prefix(" Source: ")?.trim_end_matches('.').to_owned())
}
