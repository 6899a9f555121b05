agent: agent://buyer/v1
workflows:
  restock:
    steps:
      product:
        call: agent://stock
        action: look_up
        input: {product_id: input.product_id}
      plan:
        needs: [product]
        call: agent://planner
        action: forecast
        input: {sold_per_week: steps.product.sold_per_week, left: steps.product.left, weeks: input.weeks}
      letter:
        needs: [product, plan]
        call: agent://writer
        action: write_order
        input: {product: steps.product.name, quantity: steps.plan.quantity}
    output: steps.letter.text
