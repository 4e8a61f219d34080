# `--allow @NAME` allows all of a preset's hosts. `secret set --preset NAME` binds
# a secret to those that say where it goes: `headers`, `basic` or `query`.
anthropic:
  about: Anthropic's API
  hosts:
    - {name: api.anthropic.com, headers: [X-Api-Key, Authorization]}
crates:
  about: Rust's crates, for cargo
  hosts:
    - {name: crates.io, headers: [Authorization]}
    - {name: index.crates.io}
    - {name: static.crates.io}
debian:
  about: Debian's packages, for apt
  hosts:
    - {name: deb.debian.org}
    - {name: security.debian.org}
gemini:
  about: Google's Gemini API
  hosts:
    - {name: generativelanguage.googleapis.com, headers: [X-Goog-Api-Key, Authorization], query: key}
github:
  about: GitHub, for git, gh and the API
  hosts:
    - {name: github.com, headers: [Authorization], basic: true}
    - {name: api.github.com, headers: [Authorization], basic: true}
    - {name: uploads.github.com, headers: [Authorization]}
    - {name: codeload.github.com, headers: [Authorization]}
    - {name: raw.githubusercontent.com, headers: [Authorization], basic: true}
    - {name: objects.githubusercontent.com}
    - {name: release-assets.githubusercontent.com}
gitlab:
  about: GitLab's hosted service, for git and the API
  hosts:
    - {name: gitlab.com, headers: [Authorization, Private-Token], basic: true}
go:
  about: Go's module proxy and checksum database
  hosts:
    - {name: proxy.golang.org}
    - {name: sum.golang.org}
mistral:
  about: Mistral's API
  hosts:
    - {name: api.mistral.ai, headers: [Authorization]}
npm:
  about: JavaScript packages, for npm, pnpm and yarn
  hosts:
    - {name: registry.npmjs.org, headers: [Authorization]}
    - {name: registry.yarnpkg.com, headers: [Authorization]}
openai:
  about: OpenAI's API
  hosts:
    - {name: api.openai.com, headers: [Authorization]}
openrouter:
  about: OpenRouter's API
  hosts:
    - {name: openrouter.ai, headers: [Authorization]}
pypi:
  about: Python packages, for pip, uv and twine
  hosts:
    - {name: pypi.org}
    - {name: files.pythonhosted.org}
    - {name: upload.pypi.org, basic: true}
