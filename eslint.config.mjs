import { createRequire } from "node:module";

const require = createRequire(new URL(".tools/npm/console/", import.meta.url));
const parsesHTML = "/^(innerHTML|outerHTML|insertAdjacentHTML|setHTMLUnsafe|srcdoc|createContextualFragment)$/";

export default [
  { ignores: ["**/third_party/"] },
  require("@eslint/js").configs.recommended,
  {
    rules: {
      "no-undef": "off", // tsc knows the globals.
      "no-eval": "error",
      "no-var": "error",
      "eqeqeq": "error",
      "prefer-const": ["error", { destructuring: "all" }],
      "no-restricted-syntax": ["error", { selector: `Identifier[name=${parsesHTML}]`, message: "A guest's text must stay text." }],
    },
  },
];
