//! A model's chat template, rendered as `transformers` renders it.

use crate::{Error, Result};
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind, context};

pub struct ChatTemplate {
    pub source: String,
    /// The names of the tokens that start and end a text.
    pub start: String,
    pub end: String,
}

impl ChatTemplate {
    /// A conversation of one message, up to where the model replies.
    pub fn render(&self, message: &str) -> Result<String> {
        let render = || {
            let mut environment = Environment::new();
            environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
            environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
            environment.add_function("raise_exception", |cause: String| -> Result<(), _> {
                Err(minijinja::Error::new(ErrorKind::InvalidOperation, cause))
            });
            let messages = vec![context! { role => "user", content => message }];
            let (bos_token, eos_token, tools) = (self.start.as_str(), self.end.as_str(), ());
            let variables = context! { messages, bos_token, eos_token, tools, add_generation_prompt => true };
            environment.render_str(&without_generation_tags(&self.source), variables)
        };
        render().map_err(|error| Error::Template(error.to_string()))
    }
}

/// `transformers` marks the assistant's text for training with a block that Jinja lacks, and that changes no text.
fn without_generation_tags(source: &str) -> String {
    let openings = ["{% ", "{%- "];
    openings.into_iter().fold(source.to_owned(), |source, opening| {
        source
            .replace(&format!("{opening}generation "), &format!("{opening}if true "))
            .replace(&format!("{opening}endgeneration "), &format!("{opening}endif "))
    })
}
